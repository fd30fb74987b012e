"""`bw.verify`: the proof, by trying it, that a function goes on exactly after a restart."""
