"""Results from elsewhere: the arguments `known_results` and `related_results`.

`arguments.py` is the way in. `sources.py` reads a study, a run or a table as `PastResult`s.
`matching.py` finds each one's configuration in the space. `known.py` and `related.py` then make
what the core needs.
"""
