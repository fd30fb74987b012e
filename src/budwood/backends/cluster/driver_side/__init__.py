"""The part of the cluster back end that runs in the driver."""
