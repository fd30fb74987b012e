"""A user's state may hold any public class or function, which a pickle names by its module."""

import pkgutil
from pathlib import Path

from budwood.checkpoints import pickling

RELEASED_NAMES = Path(__file__).parents[1] / "store/fixtures/format-1-names.txt"
"""Each line has the module and the name in a pickle of format 1, and then the public name."""


def test_a_pickle_of_format_1_finds_every_public_name():
    for line in RELEASED_NAMES.read_text().splitlines():
        module, name, public_name = line.split()
        pickle_of_the_name = f"c{module}\n{name}\n.".encode()
        assert pickling.loads(pickle_of_the_name) is pkgutil.resolve_name(public_name)
