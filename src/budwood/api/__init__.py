"""`bw.tune`, `bw.train` and `bw.Tuner`. Their arguments are checked here, before any work starts.

`entry.py` packs the keyword arguments into `Options`. `request.py` checks them, with the help of
the other modules, and sorts them into a `Plan` for the core and a `Job` for the workers.
"""
