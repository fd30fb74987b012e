"""Where trials run. A backend carries the core's commands to workers, and their events back."""
