"""Checkpoints on disk: folders that get their final name once whole, and then never change."""
