"""What differs between operating systems and between kinds of GPU, each in one place."""
