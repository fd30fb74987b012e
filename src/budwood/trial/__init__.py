"""What runs inside a trial: the calls that the user's function makes, and their state."""
