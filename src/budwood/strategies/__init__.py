"""The ways in which the workers of one trial train together."""
