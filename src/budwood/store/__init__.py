"""The run folder and its record: one writer, and readers that never block it."""
