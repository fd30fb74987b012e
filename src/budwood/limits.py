"""Bounds on what a program hands to Budwood. The bounds lie far above real use."""

METRICS_PER_REPORT = 10_000
METRIC_NAME_CHARACTERS = 1_000
METRIC_TEXT_CHARACTERS = 10_000
"""The length of a metric whose value is text."""

NOTES_PER_TRIAL = 1_000
NOTE_CHARACTERS = 100_000
"""The size of all of a trial's notes as JSON. Each change of the trial writes them again."""

CONFIG_BYTES = 1_000_000
"""The size of one configuration as JSON."""
CONFIG_VALUES = 100_000
"""The number of values in a space, or in a file that describes a run."""
NESTING = 32
"""The depth to which configurations, metrics, notes and state may be nested."""

LOG_BYTES = 100_000_000
"""The size at which a trial's log is cut."""
MESSAGE_BYTES = 1 << 37
"""The size of one message between the processes of a group."""

HOST_SILENCE = 65
"""The seconds without a message from a host's agent, after which the host counts as lost.

An outage of the network can cause a silence twice as long as itself, so a run outlasts an outage
of 30 s.
"""
