"""Worker processes on many hosts.

An *engine*, Ray or MPI, starts a relay on each host and carries a stream of bytes to that relay
and back. The relay starts the host's agent, which runs workers just as a local run does. On Ray,
that stream is a direct connection wherever the network allows one.

    driver_side                    engines              host_side
    ClusterBackend ─ HostHandle ── Engine ── Relay ──── HostAgent ─ Agent ─ workers
                                                            └─ TunnelServer ─ other hosts

The driver's `NetworkMonitor` decides what to do about a partition. It goes by the answers to its
pings, and by what the tunnel servers find when they probe each other. On a host, the
`DriverWatchdog` ends an agent that has lost the driver.

Each host has a scratch folder that is laid out like a run folder. The core hears of a checkpoint
only once that checkpoint is also in the run's storage: the run folder, or the checkpoint URL.
"""
