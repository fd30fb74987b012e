"""The part of the cluster backend that runs on each host."""
