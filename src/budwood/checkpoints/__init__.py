"""Checkpoints on disk: immutable folders, written aside and then renamed."""
