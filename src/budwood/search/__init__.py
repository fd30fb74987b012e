"""The built-in searchers, which choose the configurations of new trials, and their models."""
