"""The rules of a run, as a state machine: events go in and commands come out.

Nothing here does I/O or reads a clock. Start with `machine.py`.
"""
