"""The parameter-server strategy. Servers hold the model, and workers push gradients to them.

The first server is the coordinator, which also hands out the work and speaks for the trial.
"""
