"""Giving each object of a space the name that it had in the earlier calls of its run.

The record holds an object only as a name, and several objects may go by one label, as lambdas do.
So the run also keeps digests for each name. A name is never given to another object.
"""

from __future__ import annotations

import enum
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from budwood.identity.digest import Detail, Digester, are_comparable, combine
from budwood.protocol.records import ObjectRecord
from budwood.space.values import is_cut_short, is_plain_number, label_of, numbered

UNKNOWN = ObjectRecord(outline="", state="")
"""What is known of an object in a folder that holds only the object's name."""
_COMPREHENSIONS = r"(?:<(?:list|set|dict)comp>\.)*"
"""In Python 3.11, the name of a lambda includes the comprehensions in which it was made."""


class EarlierObjects(Struct, frozen=True):
    """What the record says about the objects of the earlier calls."""

    records: dict[str, ObjectRecord] = {}
    space_text: str = ""
    """The last call's space in words, which has the names of its objects in their order."""


def is_told_by_label(value: Any) -> bool:
    """Returns False if quite another object could have this object's label."""
    label = label_of(value).replace(".<locals>.", ".")
    return isinstance(value, enum.Enum) or not ("<" in label or is_cut_short(label))


class OptionNames:
    """Names the objects of one call's space.

    Attributes:
        earlier: What the record held when the names were given, or None if it was not read.
        records: What the run is to keep about each name, including those that are no longer used.
        doubts: A warning for each group of objects that could not be recognised for certain.
    """

    def __init__(self, read_earlier: Callable[[], EarlierObjects] = EarlierObjects) -> None:
        self._read_earlier = read_earlier
        self.earlier: EarlierObjects | None = None
        self.records: dict[str, ObjectRecord] = {}
        self.doubts: list[str] = []
        self._objects: dict[str, Any] = {}
        """The objects to name, by their *places*: the names that their order alone gives them."""
        self._digests: dict[str, ObjectRecord] = {}
        self._names: dict[str, str] = {}
        self._unclaimed: dict[str, ObjectRecord] = {}
        """The earlier names that no object has been given so far."""

    def assign(self, objects: Mapping[str, Any]) -> dict[str, str]:
        """Returns the name for each object, by the object's place."""
        # A number's label is the whole of it.
        self._objects = {
            place: value for place, value in objects.items() if not is_plain_number(value)
        }
        if self._objects:
            self.earlier = self._read_earlier()
            self.records = dict(self.earlier.records)
            self._unclaimed = dict(self.earlier.records)
            self._take_digests()
            self._match_by_state()
            self._match_by_outline()
            self._match_by_label(self.earlier.space_text)
            self._name_new_objects()
        return {place: self._names.get(place, place) for place in objects}

    def find(self, value: Any, candidates: Mapping[str, Any]) -> str | None:
        """Returns the name of the candidate of which `value` is a copy, if there is one."""
        for detail in (Detail.STATE, Detail.OUTLINE):
            digester = Digester(detail)
            digest = digester.of(value)
            names = [name for name, each in candidates.items() if digester.of(each) == digest]
            is_certain = detail is Detail.STATE and not digest.has_gaps
            if len(names) == 1 or (names and is_certain):
                return names[0]
        return None

    def _take_digests(self) -> None:
        outlines = Digester(Detail.OUTLINE)
        states = Digester(Detail.STATE)
        look_alikes = defaultdict(list)
        for place, value in self._objects.items():
            outline = outlines.of(value)
            state = states.of(value)
            if state.has_gaps:  # The label may show what could not be read, as a logger's name.
                outline = combine([outline, label_of(value)])
                state = combine([state, label_of(value)])
                look_alikes[state].append(place)
            self._digests[place] = ObjectRecord(str(outline), str(state))
        for places in look_alikes.values():
            if len(places) > 1 and self.records:
                self._doubt_order(places, "nothing that Budwood can read tells them apart")

    def _give(self, place: str, name: str) -> None:
        self._names[place] = name
        self.records[name] = self._digests[place]
        self._unclaimed.pop(name, None)

    def _unnamed(self) -> list[str]:
        return [place for place in self._objects if place not in self._names]

    def _match_by_state(self) -> None:
        names_by_state = _grouped(self._unclaimed, lambda name: self.records[name].state)
        for place in self._unnamed():
            if names := names_by_state.get(self._digests[place].state):
                self._give(place, names.pop(0))

    def _match_by_outline(self) -> None:
        """Recognise the objects that each process makes with other random numbers, as models."""
        names_by_outline = _grouped(self.records, lambda name: self.records[name].outline)
        places_by_outline = _grouped(self._objects, lambda place: self._digests[place].outline)
        for outline, places in places_by_outline.items():
            names = names_by_outline.get(outline, [])
            # If one of the group has come out as before, then the group is not random.
            if len(names) != len(places) or any(place in self._names for place in places):
                continue
            if len(places) > 1:
                self._doubt_order(places, "they differ only in numbers that have changed")
            for place, name in zip(places, names, strict=True):
                self._give(place, name)

    def _match_by_label(self, space_text: str) -> None:
        """Deal with the names that have no digest, or a digest from another version of Python."""
        places_by_label = _grouped(
            self._unnamed(), lambda place: _as_in_any_python(label_of(self._objects[place]))
        )
        names_by_label = _grouped(
            self._unclaimed, lambda name: _as_in_any_python(re.sub(r" #\d+$", "", name))
        )
        for label, places in places_by_label.items():
            state = self._digests[places[0]].state
            unverified = [
                name
                for name in names_by_label.get(label, [])
                if self.records[name] == UNKNOWN
                or not are_comparable(self.records[name].state, state)
            ]
            if not unverified:
                continue
            # A name that no trial has used may be missing from the records, but not from the space.
            listed = [
                name
                for name in dict.fromkeys(_names_in(space_text, label))
                if name in unverified or name not in self.records
            ]
            is_alone = len(places) == 1 and unverified == [label] and len(listed) <= 1
            if is_alone and is_told_by_label(self._objects[places[0]]):
                self._give(places[0], label)
            elif len(listed) == len(places):
                self._doubt_order(places, "another version of Budwood or Python recorded them")
                for place, name in zip(places, listed, strict=True):
                    self._give(place, name)
            elif listed:
                self.doubts.append(
                    f"the space had {len(listed)} and now has {len(places)} of {label}, and it "
                    "cannot be known which is which, as another version of Budwood or Python "
                    "recorded them. They all count as new, and earlier trials keep only a name"
                )

    def _doubt_order(self, places: list[str], reason: str) -> None:
        label = label_of(self._objects[places[0]])
        self.doubts.append(
            f"the space's values called {label} are taken to be those of the last call, in the "
            f"same order: {reason}. If they are not, use a new path"
        )

    def _name_new_objects(self) -> None:
        free_names: dict[str, Iterator[str]] = {}
        for place in self._unnamed():
            label = label_of(self._objects[place])
            names = free_names.setdefault(label, numbered(label))
            self._give(place, next(name for name in names if name not in self.records))


def _grouped(items: Any, key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _as_in_any_python(label: str) -> str:
    return re.sub(_COMPREHENSIONS, "", label)


def _names_in(space_text: str, label: str) -> list[str]:
    """Returns the names with this label that the description of a space has, in their order."""
    escaped = re.escape(label).replace("<lambda>", f"{_COMPREHENSIONS}<lambda>")
    pattern = rf"""(?<![^\s\[({{"]){escaped}(?: #\d+)?(?![^\n,:\])}}"])"""
    return re.findall(pattern, space_text)
