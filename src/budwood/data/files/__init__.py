"""Records in files that may be larger than memory, read one block at a time."""
