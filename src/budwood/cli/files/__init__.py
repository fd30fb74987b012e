"""Reading the files that describe a run: Budwood's own run files, and W&B's sweep files."""
