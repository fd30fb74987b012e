"""Training data: its sources, the order of its samples, and how far a trial has got through it."""
