"""Where trials run. A back end carries the core's commands to workers, and their events back."""
