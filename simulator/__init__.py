"""Drives Budwood's real core, driver loop and step loop with virtual processes, disk and time.

Each seed makes up a run and a series of faults, and the invariants are checked after every event.
`python -m simulator` runs many seeds, and `python -m simulator --seed N` tells the story of one.
With `--servers`, the seeds are those of runs with parameter servers.
"""
