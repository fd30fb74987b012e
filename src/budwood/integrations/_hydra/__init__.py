"""The Hydra sweeper. Hydra finds it through the module `hydra_plugins.budwood_sweeper`."""
