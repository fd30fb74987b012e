"""`prepare`: making an ordinary loop over a `DataLoader` data-parallel, elastic and resumable."""
