"""The life of a trial: how it is created, started, paused, retried and ended."""
