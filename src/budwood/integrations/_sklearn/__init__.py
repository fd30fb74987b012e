"""The parts of `SearchCV`: its space, the race of its folds, its run folder and its results."""
