"""The part of the cluster back end that runs on each host."""
