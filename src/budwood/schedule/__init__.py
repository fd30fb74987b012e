"""The built-in schedulers, which decide which trials go on.

A scheduler keeps no state of its own: it works out each decision from the view of the run.
"""
