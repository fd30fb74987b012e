"""One virtual worker: Budwood's real step loop, with virtual time, storage and connections."""
