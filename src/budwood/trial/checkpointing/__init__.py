"""When and how an attempt saves its state, and how it takes that state up again."""
