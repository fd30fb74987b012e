"""Finding the folders of a sweep and of its trials again, although their names hold the time.

A sweep's run folder is `budwood` inside Hydra's sweep folder. A link in `budwood-runs`, which is
named after the sweep's identity, leads the same command back to it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import msgspec
from omegaconf import DictConfig, OmegaConf, read_write

from budwood.driver.progress import Progress
from budwood.errors import StorageError
from budwood.files import shortest_form, write_atomically
from budwood.integrations._hydra.identity import Identity, digest_of_parts
from budwood.layout import Layout
from budwood.results.run import load
from budwood.store.schema import storage_errors
from budwood.store.writer import require_run_or_empty

_LINKS = Path("budwood-runs")
_RUN_FOLDER = "budwood"
_SWEEP_FILE = ".hydra-sweep.json"
_LINK_TO_OUTPUT = "outputs"


class _SweepRecord(msgspec.Struct):
    """What a run folder remembers of the sweep that last ran in it."""

    identity: Identity
    sweep_folder: str
    """Hydra's sweep folder, relative to the run folder."""
    times: list[tuple[tuple[str, ...], str]]
    """The arguments and the value of each `${now:...}` that the sweep's first call resolved."""


class SweepFolders:
    """Chooses the folders of a sweep, and points the sweep's config at them.

    Attributes:
        run: The run folder.
        sweep: Hydra's sweep folder, which holds the output folders of the trials.
        has_timestamp: The name that the config gives to the sweep folder depends on the time.
    """

    def __init__(self, config: DictConfig, identity: Identity, path: Path | None) -> None:
        """`path` is the run folder, if the user has named one."""
        self._config = config
        self._identity = identity
        self.sweep = _sweep_folder_of(config)
        self.has_timestamp = bool(_times_in(config))
        app = re.sub(r"[^\w-]", "_", config.hydra.job.name)
        self._link_prefix = f"{app}-{digest_of_parts(identity.command)[:8]}-"
        self._link = _LINKS / f"{self._link_prefix}{digest_of_parts(identity.parts)[:8]}"

        self.run = path or self._linked_run() or self._claim_run_folder()
        require_run_or_empty(Layout(self.run))
        record = _read_record(self.run)
        if record is not None:
            self._return_to(record)
        elif Layout(self.run).record.exists():
            raise ValueError(
                f"the run at {self.run} is no Hydra sweep: choose another hydra.sweeper.path"
            )
        if _sweep_folder_of(config) != self.sweep:
            _set_folder(config, "dir", self.sweep)

        # The same command without the path must find a sweep that it was told to take over.
        self._needs_link = path is None or (record is not None and record.identity != identity)
        if record is None:
            self.take_over()

    def take_over(self) -> None:
        """Make the folders this call's. An existing run must first have accepted the call."""
        with storage_errors(Layout(self.run), "write to"):
            self._write_record()
            self.sweep.mkdir(parents=True, exist_ok=True)
            OmegaConf.save(self._config, self.sweep / "multirun.yaml")
        if self._needs_link:
            self._make_link()

    def _linked_run(self) -> Path | None:
        record = _read_record(self._link)
        if record is None or record.identity != self._identity:
            return None
        return self._link.resolve()

    def _claim_run_folder(self) -> Path:
        if self.has_timestamp:
            # Another sweep may have started in the same second.
            with storage_errors(Layout(self.sweep), "write to"):
                self.sweep = next(
                    each for each in _variants_of(self.sweep) if _claim(each / _RUN_FOLDER)
                )
        else:
            self._require_no_other_sweep(self.sweep / _RUN_FOLDER)
        self._warn_of_earlier_version()
        return self.sweep / _RUN_FOLDER

    def _require_no_other_sweep(self, run: Path) -> None:
        record = _read_record(run)
        if record is None or record.identity == self._identity or not _has_results(run):
            return
        raise ValueError(
            f"{shortest_form(self.sweep)} holds a sweep that differs from this one in: "
            f"{self._identity.differences_from(record.identity)}. For a new sweep, give another "
            "hydra.sweep.dir. To continue that sweep anyway, add "
            f"hydra.sweeper.path={shortest_form(run)}"
        )

    def _warn_of_earlier_version(self) -> None:
        links = sorted(_LINKS.glob(f"{self._link_prefix}*"), key=lambda each: each.lstat().st_mtime)
        for link in reversed(links):
            record = _read_record(link)
            if record is not None and record.identity != self._identity and _has_results(link):
                Progress().warn(
                    "this is a new sweep, because the last one with this command differs in: "
                    f"{self._identity.differences_from(record.identity)}. To continue that sweep "
                    f"anyway, add hydra.sweeper.path={shortest_form(link.resolve())}"
                )
                return

    def _return_to(self, record: _SweepRecord) -> None:
        self.sweep = (self.run / record.sweep_folder).resolve()
        OmegaConf.get_cache(self._config)["now"].update(record.times)
        if record.identity != self._identity and _has_results(self.run):
            differences = self._identity.differences_from(record.identity)
            Progress().warn(f"this call differs from the sweep's last one in: {differences}")

    def _write_record(self) -> None:
        self.run.mkdir(parents=True, exist_ok=True)
        sweep_folder = os.path.relpath(self.sweep, self.run.resolve())
        record = _SweepRecord(self._identity, sweep_folder, _times_in(self._config))
        with write_atomically(self.run / _SWEEP_FILE) as temporary:
            temporary.write_bytes(msgspec.json.encode(record))

    def _make_link(self) -> None:
        if self._linked_run() is not None:
            return
        try:
            _LINKS.mkdir(exist_ok=True)
            self._link.unlink(missing_ok=True)
            self._link.symlink_to(os.path.relpath(self.run.resolve(), _LINKS.resolve()))
        except OSError as error:
            self._needs_link = False
            Progress().warn(
                f"cannot note this sweep in {_LINKS} ({error}). To continue it later, add "
                f"hydra.sweeper.path={shortest_form(self.run)}"
            )


def require_subdir(config: DictConfig) -> None:
    if OmegaConf.to_container(config.hydra.sweep)["subdir"] in ("", ".", "./"):
        raise ValueError(
            "hydra.sweep.subdir would give all trials one output folder, but they run at the same "
            "time: remove that setting"
        )


def use_own_output_folder(config: DictConfig, trial_folder: Path, is_retraining: bool) -> None:
    """Point a job's config at an output folder that this trial alone has, in all its attempts.

    That is the folder which the config names, unless that folder was there before the trial. A
    link in Budwood's own folder for the trial remembers the choice.
    """
    link = trial_folder / _LINK_TO_OUTPUT
    sweep_folder = _sweep_folder_of(config)
    # Retraining must not touch the files that the trial wrote, so its `link` is a plain folder.
    if not is_retraining and not link.is_symlink():
        named_folder = (sweep_folder / str(config.hydra.sweep.subdir)).resolve()
        folder = next(filter(_claim, _variants_of(named_folder)))
        try:
            link.symlink_to(os.path.relpath(folder, trial_folder.resolve()))
        except FileExistsError:  # Another worker of this trial was quicker.
            folder.rmdir()
    # A resolver might give another name when Hydra asks it again.
    _set_folder(config, "dir", sweep_folder)
    _set_folder(config, "subdir", os.path.relpath(link.resolve(), sweep_folder))


def output_folder_in(trial_folder: Path) -> Path:
    """Returns the output folder of the trial that has this folder of Budwood's."""
    return (trial_folder / _LINK_TO_OUTPUT).resolve()


def _sweep_folder_of(config: DictConfig) -> Path:
    return Path(str(config.hydra.sweep.dir)).resolve()


def _set_folder(config: DictConfig, name: str, folder: Path | str) -> None:
    with read_write(config.hydra.sweep):
        config.hydra.sweep[name] = str(folder).replace("${", r"\${")


def _times_in(config: DictConfig) -> list[tuple[tuple[str, ...], str]]:
    return list(OmegaConf.get_cache(config)["now"].items())


def _variants_of(folder: Path) -> Iterator[Path]:
    yield folder
    for number in count(2):
        yield folder.with_name(f"{folder.name}-{number}")


def _claim(folder: Path) -> bool:
    """Make the folder. Returns False if it was there, so that only one process can get it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _read_record(run: Path) -> _SweepRecord | None:
    with storage_errors(Layout(run), "read"):
        try:
            return msgspec.json.decode((run / _SWEEP_FILE).read_bytes(), type=_SweepRecord)
        except (FileNotFoundError, NotADirectoryError):
            return None


def _has_results(run: Path) -> bool:
    """Returns True if the sweep is at work, or has anything to show but failures."""
    try:
        loaded = load(run)
    except StorageError:
        return False
    return loaded._is_live or any(trial.status != "failed" for trial in loaded.trials)
