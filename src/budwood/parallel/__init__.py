"""Training in several processes: the data ledger, and collective operations that survive faults."""
