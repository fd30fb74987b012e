"""Capturing and restoring the user's objects and the random generators."""
