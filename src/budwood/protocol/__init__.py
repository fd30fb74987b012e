"""What the driver and the workers share: events, commands, records and the goal."""
