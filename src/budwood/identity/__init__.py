"""Recognising code, data and other objects by their contents, from one process to the next."""
