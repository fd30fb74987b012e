"""The Hydra sweeper. Hydra finds it through the module `hydra_plugins.budwood_sweeper`."""

from budwood.errors import warn_if_old

warn_if_old("hydra", "the Hydra sweeper")  # Hydra has been imported, as it loads the sweeper.
