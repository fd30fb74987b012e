"""What a run found. Reading starts no work, imports no code and unpickles nothing."""
