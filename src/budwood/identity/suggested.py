"""Names for the objects that are options of `bw.suggest`.

Each trial makes these objects anew, perhaps around its own model or data. So a name holds only as
much as tells its object from the other options, and never the object's place among them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from budwood.identity.bytecode import summarize
from budwood.identity.digest import Detail, Digest, Digester, combine
from budwood.space.values import label_of, numbered


def name_options(objects: Mapping[str, Any]) -> dict[str, str]:
    """Returns the name for each object, by the name that the order of the options gives it."""
    places_by_stem = defaultdict(list)
    for place, value in objects.items():
        stem = label_of(value)
        if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
            stem += f" {summarize(value.__code__).digest[:8]}"
        places_by_stem[stem].append(place)

    names = {}
    for stem, places in places_by_stem.items():
        if len(places) == 1:
            names[places[0]] = stem
            continue
        marks = _marks([objects[place] for place in places])
        # Options that are the same in all that can be read are numbered.
        free_names = {mark: numbered(f"{stem} {mark}") for mark in marks}
        for place, mark in zip(places, marks, strict=True):
            names[place] = next(free_names[mark])
    return names


def _marks(values: list[Any]) -> list[str]:
    """Returns a digest of each value's parts, without the parts that all the values share."""
    for detail in Detail:
        digester = Digester(detail)
        parts = [_numbered_parts(digester, value) for value in values]
        shared = set(parts[0]).intersection(*parts)
        own_parts = [
            [part for index, part in each if (index, part) not in shared] for each in parts
        ]
        marks = [combine(each).value.hex()[:8] for each in own_parts]
        if len(set(marks)) == len(marks):
            break
    return marks


def _numbered_parts(digester: Digester, value: Any) -> list[tuple[int, Digest | str]]:
    try:
        return list(enumerate(digester.parts_of(value)))
    except Exception:  # Any object may refuse to be read, and in any way.
        return []
