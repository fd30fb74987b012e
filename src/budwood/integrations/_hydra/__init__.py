"""The Hydra sweeper. Hydra finds it through the module `hydra_plugins.budwood_sweeper`."""

from budwood.errors import require_recent

require_recent("hydra", "the Hydra sweeper")  # Hydra has been imported, as it loads the sweeper.
