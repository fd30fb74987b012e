"""Moving bytes between processes.

Every message on a socket is a frame (`framing`), and whoever must not block sends through a
`SendQueue`. On top of these, `mesh` connects all the ranks of a group with each other, and
`connections` connects workers with parameter servers. `sockets` says how they find each other.
"""
