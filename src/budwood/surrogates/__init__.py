"""Models that predict a result from a configuration."""
