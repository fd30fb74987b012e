"""Kills drivers, templates and workers of real runs at random, and counts what is lost."""

import time
from collections import Counter
from contextlib import suppress
from random import Random

import psutil

import budwood as bw
from benchmarks.launch import Launch

HARMS = (
    "finished trials lost",
    "finished trials run again",
    "committed checkpoints lost",
    "histories with a step doubled or missing",
    "processes left",
    "ordered runs that differ from an unbroken one",
)
LOST, RUN_AGAIN, CHECKPOINTS, STEPS, PROCESSES, DIFFER = HARMS


def _trials(path):
    return bw.load(path).trials if (path / "record.sqlite").exists() else []


def _victim(driver, kind, rng):
    family = [psutil.Process(driver.pid)]
    for _ in range(["driver", "template", "worker"].index(kind)):
        family = [child for parent in family for child in parent.children()]
    family = [process for process in family if process.status() != psutil.STATUS_ZOMBIE]
    return rng.choice(family) if family else None


def _left_over(launch):
    deadline = time.monotonic() + 5
    while (left := launch.processes()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return len(left)


def _note_progress(launch):
    """What the record holds now goes into the diary: no later attempt may start from less."""
    with suppress(bw.StorageError), open(launch.folder / "run.diary", "a", buffering=1) as diary:
        for trial in _trials(launch.folder / "run"):
            if trial.status in ("completed", "stopped"):
                diary.write(f"finished {trial.id} {trial.score}\n")
            elif trial.latest_checkpoint:
                diary.write(f"saved {trial.id} {trial.latest_checkpoint.step}\n")


def _unreadable_checkpoints(path):
    count = 0
    for trial in _trials(path):
        for checkpoint in {trial.checkpoint, trial.latest_checkpoint} - {None}:
            try:
                count += checkpoint.load()["state"]["steps"] != checkpoint.step
            except bw.StorageError:
                count += 1
    return count


def _torment(launch, seed, kills, budget, harms):
    rng = Random(seed)
    while True:
        driver = launch.start("chaos_run", "run", seed, 0.04)
        while driver.poll() is None and kills.total() < budget:
            time.sleep(rng.uniform(0, 0.5))
            kind = rng.choice(["driver", "template", "worker"])
            _note_progress(launch)
            with suppress(psutil.NoSuchProcess):
                if victim := _victim(driver, kind, rng):
                    victim.kill()
                    kills[kind] += 1
                    if kind == "driver":
                        driver.wait()
        if driver.wait() != -9:
            launch.finish()
        launch.started.clear()
        harms[PROCESSES] += _left_over(launch)
        with suppress(bw.StorageError):  # The first driver died before it recorded anything.
            harms[CHECKPOINTS] += _unreadable_checkpoints(launch.folder / "run")
        if driver.returncode == 0:
            return


def _audit(launch, harms):
    trials, finished, saved = bw.load(launch.folder / "run").trials, {}, {}
    for what, trial, value in map(str.split, launch.lines("run.diary")):
        if what == "finished":
            harms[LOST] += finished.setdefault(trial, value) != value
        elif what == "saved":
            saved[trial] = int(value)
        else:
            harms[RUN_AGAIN] += trial in finished
            harms[CHECKPOINTS] += int(value) < saved.get(trial, 0)
    for trial, score in finished.items():
        now = trials[int(trial)]
        harms[LOST] += now.status not in ("completed", "stopped") or str(now.score) != score
    for trial in trials:
        harms[LOST] += trial.status == "failed"
        counted = [(entry["step"], entry["counted"]) for entry in trial.history]
        harms[STEPS] += counted != [(n + 1, n + 1) for n in range(len(counted))]


def _outcome(path):
    return [(t.config, t.status, [entry["loss"] for entry in t.history]) for t in _trials(path)]


def run(budget):
    """Returns the kills by kind, the harms, and the number of runs."""
    kills, harms, seed = Counter(), dict.fromkeys(HARMS, 0), 0
    while kills.total() < budget:
        seed += 1
        with Launch() as launch:
            _torment(launch, seed, kills, budget, harms)
            _audit(launch, harms)
            if seed % 2 == 0:
                launch.start("chaos_run", "unbroken", seed, 0)
                launch.finish()
                harms[DIFFER] += _outcome(launch.folder / "run") != _outcome(
                    launch.folder / "unbroken"
                )
    return kills, harms, seed


def main(budget):
    kills, harms, runs = run(budget)
    print(f"\nChaos: {kills.total()} kills in {runs} runs, {dict(kills)}")
    for harm, count in harms.items():
        print(f"  {count} {harm}")
    if any(harms.values()):
        raise SystemExit(1)
