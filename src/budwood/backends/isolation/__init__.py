"""Keeping a trial's result independent of how its worker began, and of the trials before it."""
