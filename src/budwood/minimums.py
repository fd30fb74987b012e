"""The oldest version of each optional library that Budwood works with."""

from __future__ import annotations

import sys
from itertools import takewhile

MINIMUMS = {
    "ui": {"plotly": "6.3", "starlette": "0.40", "uvicorn": "0.30"},
    "torch": {"torch": "2.6"},
    "pandas": {"pandas": "2"},
    "parquet": {"pyarrow": "14"},
    "ray": {"ray": "2.50"},
    "mpi": {"mpi4py": "4"},
    "remote": {"fsspec": "2024.6"},
    "optuna": {"optuna": "5"},
    "lightning": {"lightning": "2.2"},
    "transformers": {"transformers": "5", "accelerate": "1.3"},
    "lightgbm": {"lightgbm": "4.6"},
    "xgboost": {"xgboost": "2.1.4"},
    "sklearn": {"sklearn": "1.6"},
    "hydra": {"hydra": "1.3"},
    "tensorboard": {"tensorboard": "2.16"},
    "mlflow": {"mlflow": "3"},
}
"""The modules of each extra. A test compares this with `pyproject.toml`."""
_DISTRIBUTIONS = {"sklearn": "scikit-learn", "hydra": "hydra-core", "mlflow": "mlflow-skinny"}
"""The modules that pip knows by another name."""


def requirements(extra: str) -> list[str]:
    """Returns the extra's libraries with their minimum versions, as pip takes them."""
    modules = MINIMUMS[extra]
    return [f"{_DISTRIBUTIONS.get(name, name)}>={version}" for name, version in modules.items()]


def install_command(extra: str) -> str:
    """Returns a command that installs or upgrades the extra's libraries, in any shell.

    The command does not name Budwood, since pip would look for that name on PyPI.

    >>> print(install_command("sklearn"))
    pip install "scikit-learn>=1.6"
    """
    return "pip install " + " ".join(f'"{each}"' for each in requirements(extra))


def shortfall(extra: str) -> str | None:
    """Returns what is needed, if one of the extra's modules is imported and is too old."""
    for module, minimum in MINIMUMS[extra].items():
        version = str(getattr(sys.modules.get(module), "__version__", ""))
        numbers = _numbers(version)
        # A build from source may call itself 0.0.0, or have no version at all.
        if any(numbers) and numbers < _numbers(minimum):
            return f"{module} {minimum} or later, but {version} is installed"
    return None


def _numbers(version: str) -> list[int]:
    """Returns the numbers with which a version begins.

    >>> _numbers("2.6.0a0+git1")
    [2, 6, 0]
    """
    start = "".join(takewhile(lambda character: character in "0123456789.", version))
    return [int(number) for number in start.split(".") if number]
