"""The built-in schedulers, one to a file. None keeps any state beyond the view of the run."""
