"""Found state: what a loop changes beyond the objects that it names, and how that is restored."""
