"""The built-in searchers, one to a file."""
