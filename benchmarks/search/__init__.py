"""How good the results of a search are, for the training that it takes."""
