"""What `Report` costs LightGBM and XGBoost.

Each trial is the run's best and improves for long, which is the case with the most to save.
"""

import json
import tempfile
import time
from pathlib import Path

import lightgbm
import numpy as np
import xgboost

import budwood as bw
from budwood.integrations.lightgbm import Report as LightGBMReport
from budwood.integrations.xgboost import Report as XGBoostReport

SIZES = ((500, 1_000), (10_000, 200))
"""The numbers of training rows and of rounds."""
REPETITIONS = 3


def make_data(rows):
    random = np.random.default_rng(0)
    x = random.random((rows + rows // 4, 20))
    y = np.sin(6 * x[:, 0] * x[:, 1]) + x[:, 2:8].sum(1) + random.normal(0, 0.3, len(x))
    return (x[:rows], y[:rows]), (x[rows:], y[rows:])


def with_lightgbm(data, rounds, callbacks):
    params = {"learning_rate": 0.03, "bagging_fraction": 0.8, "bagging_freq": 1}
    params |= {"num_threads": 1, "verbose": -1}
    train, valid = (lightgbm.Dataset(*part) for part in data)
    lightgbm.train(params, train, rounds, [valid], ["valid"], callbacks=callbacks)


def with_xgboost(data, rounds, callbacks):
    params = {"learning_rate": 0.03, "subsample": 0.8, "max_depth": 4, "nthread": 1}
    train, valid = (xgboost.DMatrix(*part, nthread=1) for part in data)
    options = {"evals": [(valid, "valid")], "verbose_eval": False}
    xgboost.train(params, train, rounds, callbacks=callbacks, **options)


def time_a_trial(config, boost, report, data, rounds, results):
    """Plain training and training with `Report` are timed in one worker, one after the other."""
    boost(data, 5, [])
    seconds = []
    for callbacks in ([], [report()]):
        began, began_on_the_core = time.perf_counter(), time.process_time()
        boost(data, rounds, callbacks)
        seconds.append((time.perf_counter() - began, time.process_time() - began_on_the_core))
    results.write_text(json.dumps(seconds))


def measure(boost, report, metric, rows, rounds):
    """Returns the seconds by the clock and on the core, of plain training and with `Report`."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "seconds")
        args = {"boost": boost, "report": report, "rounds": rounds, "results": results}
        args["data"] = make_data(rows)
        bw.train(time_a_trial, minimize=metric, args=args, path=Path(folder, "run"), quiet=True)
        return json.loads(results.read_text())


def main():
    libraries = {
        "LightGBM": (with_lightgbm, LightGBMReport, "valid/l2"),
        "XGBoost": (with_xgboost, XGBoostReport, "valid/rmse"),
    }
    for name, library in libraries.items():
        for rows, rounds in SIZES:
            times = np.array([measure(*library, rows, rounds) for _ in range(REPETITIONS)])
            plain, reported = times[:, 0], times[:, 1]
            by_clock, on_core = np.median(reported / plain - 1, axis=0)
            print(
                f"{name}, {rows} rows, {rounds} rounds of "
                f"{1000 * np.median(plain[:, 1]) / rounds:.2f} ms: Report adds {by_clock:+.0%} "
                f"by the clock, and {on_core:+.0%} on the worker's core",
                flush=True,
            )
