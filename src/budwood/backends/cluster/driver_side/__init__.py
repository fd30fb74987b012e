"""The part of the cluster backend that runs in the driver."""
