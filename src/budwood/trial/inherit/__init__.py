"""Taking up another trial's state without losing this trial's own settings."""
