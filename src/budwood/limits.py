"""Bounds on what a program hands to Budwood. They lie far above real use."""

METRICS_PER_REPORT = 10_000
METRIC_NAME_CHARACTERS = 1_000
METRIC_TEXT_CHARACTERS = 10_000
CONFIG_BYTES = 1_000_000
CONFIG_VALUES = 100_000
NESTING = 32
LOG_BYTES = 100_000_000
MESSAGE_BYTES = 1 << 37
HOST_SILENCE = 65
"""Seconds without a word from a host's agent, after which it is given up.

An outage of the network can cause a silence twice as long as itself, so this outlasts one of 30 s.
"""
