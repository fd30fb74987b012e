"""`bw.tune` and `bw.train`: their arguments are checked here, before any work starts."""
