"""Telling whether the code and the data are those of an earlier call, and numbering them."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from budwood.driver.fingerprint import fingerprint, has_changed
from budwood.driver.origin import Origin
from budwood.driver.resume import require_same_start
from budwood.identity.checksums import files_checksum
from budwood.identity.digest import Detail, Digester, are_comparable, combine
from budwood.identity.places import PortablePaths
from budwood.protocol.events import RecordsOpened
from budwood.space.values import is_plain_number
from budwood.store.schema import RunRecord
from budwood.trial.job import Job
from budwood.trial.model import Adapter

Parts = dict[str, str]
"""A digest for each part of the code and the data, under the words that name it to the user."""

CODE = "the function's code"
_START_FROM = "start_from"
_NO_CHECKPOINT = "none"
_MOST_SETS_OF_RECORDS = 100


class Change(NamedTuple):
    """A move of a run from one revision to another."""

    old: int
    new: int
    parts: list[str]
    """The names of the parts that differ."""

    def __str__(self) -> str:
        *others, last = self.parts
        subject = f"{', '.join(others)} and {last} have" if others else f"{last} has"
        return f"{subject} changed (from revision {self.old} of the run to {self.new})"


def parts_of_call(job: Job, origin: Origin | None) -> Parts:
    """Returns the digests of all that a call gives its trials, apart from their configurations."""
    digester = Digester(Detail.ALL)
    fn = job.fn.func if isinstance(job.fn, Adapter) else job.fn
    code, variables = digester.of_trial_function(fn)
    # A function may get a description of its code as an argument, as that of a program does.
    code_arguments = getattr(type(fn), "code_arguments", ())
    code = combine([code, *(digester.of(job.args[name]) for name in code_arguments)])
    arguments = {name: value for name, value in job.args.items() if name not in code_arguments}

    parts = {CODE: str(code), "wrap": str(digester.of(job.wrap, is_captured=True))}
    parts |= {f"the variable {name}": str(digest) for name, digest in variables.items()}
    parts["the set of names in args"] = str(combine(sorted(arguments)))
    parts |= {f"args[{name!r}]": str(digester.of(value)) for name, value in arguments.items()}
    for name, value in job.objects.items():
        if not is_plain_number(value):
            parts[f"the space's value {name}"] = str(digester.of(value))
    if origin is not None:
        parts[_START_FROM] = origin.record.id
    return parts


class Revisions:
    """Keeps the list of revisions in the run's row, and the number of the current revision.

    Two sets of parts are one revision if all the parts that both have are the same. So a new option
    of the space begins no revision, and undoing an edit leads back to the earlier revision.
    """

    def __init__(self, record: RunRecord) -> None:
        self._record = record

    @cached_property
    def _paths(self) -> PortablePaths:
        return PortablePaths()

    def begin_call(self, parts: Parts, job: Job) -> Change | None:
        """Make the revision with these parts, and with the files as they are now, the current."""
        record = self._record
        parts = self._with_start(parts, job)
        if not record.revisions:  # The run is new, or from before revisions were recorded.
            record.revisions = [{}]
        if record.code and not has_changed(record.code, fingerprint(job.fn, job.args)):
            record.revisions[0] = parts
            record.code = ""
        elif record.code:
            record.revisions[0] = {CODE: "known only by its fingerprint"}
        return self._move_to(parts | self._parts_of_known_records())

    def _with_start(self, parts: Parts, job: Job) -> Parts:
        """A later call may leave `start_from` out, but it is a change if a later call adds one."""
        record = self._record
        if not (record.revisions or record.code):  # The run is new.
            return {_START_FROM: _NO_CHECKPOINT} | parts
        current = record.revisions[record.revision - 1] if record.revisions else {}
        if _START_FROM in parts:
            old_id = current.get(_START_FROM, _NO_CHECKPOINT)
            require_same_start(old_id, parts[_START_FROM], job.layout)
        elif _START_FROM in current:
            return parts | {_START_FROM: current[_START_FROM]}
        return parts

    def note_records(self, event: RecordsOpened) -> Change | None:
        """Take in the files that a trial has opened, which each later call looks at again."""
        record = self._record
        paths = [self._paths.shorten(path) for path in event.paths]
        name = _name_of_records(paths)
        if name not in record.record_files and len(record.record_files) >= _MOST_SETS_OF_RECORDS:
            return None
        record.record_files[name] = paths
        return self._move_to(record.revisions[record.revision - 1] | {name: event.checksum})

    def _parts_of_known_records(self) -> Parts:
        parts = {}
        for name, paths in self._record.record_files.items():
            from budwood.data.files.records import files_at  # It needs numpy, a slow import.

            try:
                parts[name] = files_checksum(files_at(map(self._paths.expand, paths)))
            except (OSError, ValueError):
                continue  # The files may be on other hosts, whose trials will tell of them.
        return parts

    def _move_to(self, parts: Parts) -> Change | None:
        record = self._record
        old = record.revision
        differences = _differences(record.revisions[old - 1], parts)
        if differences:
            record.revision = self._find(parts) or self._add()
        record.revisions[record.revision - 1] |= parts
        return Change(old, record.revision, differences) if differences else None

    def _find(self, parts: Parts) -> int | None:
        """Returns the earlier revision that has these parts, and is known to have them."""
        record = self._record
        for number, earlier in enumerate(record.revisions, start=1):
            lacks_records = any(
                name in parts and name not in earlier for name in record.record_files
            )
            is_verifiable = are_comparable(earlier.get(CODE, ""), parts.get(CODE, ""))
            if is_verifiable and not lacks_records and not _differences(earlier, parts):
                return number
        return None

    def _add(self) -> int:
        self._record.revisions.append({})
        return len(self._record.revisions)


def _differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        name
        for name, digest in new.items()
        if name in old and old[name] != digest and are_comparable(old[name], digest)
    ]


def cannot_compare(old: RunRecord, parts: Parts) -> str | None:
    """Returns a warning if a change since the run's last call would go unnoticed."""
    if not old.revisions:
        has_data = any(name.startswith(("args[", "the variable ")) for name in parts)
        if has_data and old.kind != "Tuner":  # A Tuner never sees the code or the data.
            return (
                "an earlier version of Budwood began this run and kept no checksums of its data, "
                "so the data is taken to be the same"
            )
    last_code = old.revisions[old.revision - 1].get(CODE, "") if old.revisions else old.code
    if not are_comparable(last_code, parts.get(CODE, "")):
        return "the last call used another version of Python, so the code is taken to be the same"
    return None


def _name_of_records(paths: Sequence[str]) -> str:
    if len(paths) == 1:
        return f"the data in {paths[0]}"
    checksum = zlib.crc32(ascii(paths).encode())
    return f"the data in {paths[0]} and {len(paths) - 1} more (list {checksum:08x})"
