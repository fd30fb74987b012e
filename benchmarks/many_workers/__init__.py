"""How busy one driver keeps many virtual workers.

A simulation is a real call of `bw.tune`: the core, the algorithms, the record and the driver's side
of the cluster backend all do their work, and the virtual clock moves on by the time that they
take. Only the engine is virtual. Behind it, virtual hosts decode the driver's bytes and run the
real step loop, which takes only virtual time. What is virtual is charged at its `Costs`, which
`measure.py` finds on a real Ray cluster.

`python -m benchmarks cluster` gives all the figures. `python -m benchmarks.many_workers` runs or
profiles one simulation of any size, and starts no cluster.
"""
