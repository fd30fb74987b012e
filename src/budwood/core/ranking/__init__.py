"""Scores over steps, trials in order of merit, and the configurations that have been tried."""
