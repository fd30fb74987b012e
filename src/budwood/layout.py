"""Where things are in a run folder. The record holds no path, so the folder can move."""

from __future__ import annotations

from os import PathLike
from pathlib import Path


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.remote: str | None = None
        """The URL of a folder that has the checkpoints instead, once the record has told of it."""
        self.record = root / "record.sqlite"
        self.lock = root / "driver.lock"
        self.checkpoints = root / "checkpoints"
        self.set_aside = root / "set-aside"
        """Whole checkpoints that the record does not know. Only the user removes them."""
        self.logs = root / "logs"
        self.resize = root / "resize"
        """A number of workers that `bw.resize` has asked for. The driver takes it away."""
        self.stop = root / "stop"
        """Made by `budwood stop`, and removed between drivers."""
        self.scratch = root / "scratch"
        """Copies of files that running trials were given back. Emptied between drivers."""

    @classmethod
    def at(cls, path: str | PathLike[str]) -> Layout:
        return cls(Path(path).expanduser().absolute())

    def checkpoint(self, checkpoint_id: str) -> Path:
        return self.checkpoints / checkpoint_id

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def log(self, trial: int, member: int = 0) -> str:
        """A plain string: building a Path would show in a profile."""
        return f"{self.logs}/{trial}.{member}.log" if member else f"{self.logs}/{trial}.log"

    def trial_dir(self, trial: int) -> Path:
        return self.root / "trials" / str(trial)

    def attempt_dir(self, trial: int, is_retraining: bool) -> Path:
        """An attempt's `bw.context().dir`. Retraining must not overwrite what the trial wrote."""
        return self.scratch / f"retraining-{trial}" if is_retraining else self.trial_dir(trial)

    def read_log(self, trial: int, start: int = 0, member: int = 0) -> str:
        """The trial's log from byte `start`, or with a negative one its tail."""
        try:
            with open(self.log(trial, member), "rb") as file:
                file.seek(start if start >= 0 else max(file.seek(0, 2) + start, 0))
                return file.read().decode(errors="replace")
        except (FileNotFoundError, NotADirectoryError):
            return ""
