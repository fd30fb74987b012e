"""Worker processes on many hosts.

An *engine*, Ray or MPI, starts a relay on each host and carries a stream of bytes to it and back.
The relay starts the host's agent. The driver's end of all this is the fleet.

    fleet ─ handle ─ engine ─ relay ─ outpost ─ agent ─ workers
                                        └─ gate ─ the gates of other hosts

The fleet's network monitor decides what to do about a partition, from the answers to its pings and
the gates' probes of each other. An outpost's watchdog ends a host that has lost the driver.

Each host has a scratch folder that is laid out like a run folder. The core hears of a checkpoint
only once it is also *home*: in the run folder, or at the run's URL.
"""
