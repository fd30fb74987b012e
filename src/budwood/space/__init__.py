"""What a search may try: distributions, the tree that nests them, and configurations as text."""
