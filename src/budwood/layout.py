"""Where things are in a run folder. The record holds no path, so the folder can move."""

from __future__ import annotations

import os
from pathlib import Path


class Layout:
    """The paths of the files and folders of one run."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.record = root / "record.sqlite"
        self.lock = root / "driver.lock"
        self.tuners = root / "tuners"
        """Holds a lock for each open `bw.Tuner`, and the lock by which they take turns."""
        self.search_terms = root / ".search.json"
        """Only the folder of a `SearchCV` has this file, which says what its scores depend on."""
        self.logs = root / "logs"
        self.checkpoints = root / "checkpoints"
        self.remote: str | None = None
        """The URL of the folder that holds the checkpoints instead. It is set from the record."""
        self.set_aside = root / "set-aside"
        """Holds whole checkpoints that the record does not know. Only the user removes them."""
        self.resize = root / "resize"
        """Holds the number of workers that `bw.resize` asked for. The driver removes the file."""
        self.stop = root / "stop"
        """The file by which `budwood stop` ends a run. The next driver removes the file."""
        self.scratch = root / "scratch"
        """Holds copies of the files that trials got from checkpoints. Each driver empties it."""

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Layout:
        """Returns the layout for a path as users give it, which may be relative or start with ~."""
        return cls(Path(path).expanduser().absolute())

    def checkpoint(self, checkpoint_id: str) -> Path:
        return self.checkpoints / checkpoint_id

    def checkpoints_to_look_for(self, checkpoint_ids: list[str]) -> list[str]:
        """Returns the ids of those checkpoints that may have a folder here.

        Under a `checkpoint_url` few have, so one listing spares a look for each of the others.
        """
        if self.remote is None:
            return checkpoint_ids
        try:
            names = set(os.listdir(self.checkpoints))
        except OSError as error:
            return [] if isinstance(error, FileNotFoundError) else checkpoint_ids
        return [checkpoint_id for checkpoint_id in checkpoint_ids if checkpoint_id in names]

    def relative(self, path: Path) -> str:
        """Returns a path inside the run folder as text that stays valid when the folder moves."""
        return path.relative_to(self.root).as_posix()

    def log(self, trial: int, process: int = 0) -> str:
        """Returns the path of the log of one process of a trial.

        The path is a string, because building a `Path` for each attempt shows in a profile.
        """
        if process:
            return f"{self.logs}/{trial}.{process}.log"
        return f"{self.logs}/{trial}.log"

    def trial_dir(self, trial: int) -> Path:
        return self.root / "trials" / str(trial)

    def attempt_dir(self, trial: int, is_retraining: bool) -> Path:
        """Returns the folder that an attempt gets as `bw.context().dir`."""
        if is_retraining:  # Retraining must not overwrite the files that the trial wrote.
            return self.scratch / f"retraining-{trial}"
        return self.trial_dir(trial)

    def read_log(self, trial: int, start: int = 0, process: int = 0) -> str:
        """Returns a log from byte `start` on. A negative `start` counts from the log's end."""
        try:
            with open(self.log(trial, process), "rb") as file:
                if start < 0:
                    size = file.seek(0, os.SEEK_END)
                    start = max(size + start, 0)
                file.seek(start)
                return file.read().decode(errors="replace")
        except (FileNotFoundError, NotADirectoryError):
            return ""
