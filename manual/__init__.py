"""Writes the pages under docs/reference/api from the docstrings and the commands' help texts."""
