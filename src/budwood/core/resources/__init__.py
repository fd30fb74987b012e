"""The cores and GPUs of a run, and which trial gets which."""
