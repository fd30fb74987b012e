"""Attempts that have several processes. To the rest of the core, a group acts as one process."""
