"""Lightning and the Trainer on an elastic group of workers.

Each worker runs the framework as if it were the only process. The training loader hands out whole
batches that are not loaded yet, and each worker loads its own slice of them. The gradients are
shared after each backward pass. If a worker is lost with its slice, the others undo the training
step and call it again.
"""
