"""Which checkpoints a run keeps, and which of them other trials may start from."""
