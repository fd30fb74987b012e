"""Writing the winners of a sweep to `optimization_results.yaml`, as Hydra's other sweepers do."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
from omegaconf import OmegaConf

from budwood.files import write_atomically
from budwood.integrations._hydra.folders import output_folder_in
from budwood.integrations._hydra.space import SweepSpace
from budwood.results.run import Run
from budwood.results.trial import Trial
from budwood.space.values import label_of

_FILE = "optimization_results.yaml"


def write_results(run: Run, sweep_folder: Path, space: SweepSpace, metrics: list[str]) -> None:
    """`metrics` are the names of the objectives, in the order of `hydra.sweeper.direction`."""
    results: dict[str, Any] = {"name": "budwood"}
    solutions = [_solution(trial, space, metrics) for trial in run._winners]
    if len(metrics) > 1:
        results["solutions"] = solutions
    elif solutions:
        (best,) = solutions
        results["best_params"] = best["params"]
        results["best_value"] = best["values"][0]
        results["best_output_dir"] = best["output_dir"]
    if run._ranking_note is not None:
        results["warning"] = run._ranking_note
    with write_atomically(sweep_folder / _FILE) as temporary:
        # An option of `bw.suggest` may be any object.
        OmegaConf.save(OmegaConf.create(msgspec.to_builtins(results, enc_hook=label_of)), temporary)


def _solution(trial: Trial, space: SweepSpace, metrics: list[str]) -> dict[str, Any]:
    keys = {parameter.name: parameter.key for parameter in space.parameters}
    scores = trial.scores
    if trial.repeats > 1 and trial._summary is not None:  # Repeats are ranked by their means.
        scores = dict(zip(scores, trial._summary.means, strict=False))
    return {
        "params": {keys.get(name, name): value for name, value in trial.config.items()},
        "values": [scores[metric] for metric in metrics],
        "output_dir": str(output_folder_in(trial.dir)),
    }
