"""The error for a mistake in a file or in the value of a flag."""


class InputError(ValueError):
    """A mistake in what the user typed. The message says where it is, and is shown unchanged."""
