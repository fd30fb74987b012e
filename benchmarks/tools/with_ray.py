"""Ray Tune, with actors reused and with its loggers and dashboard off."""

import math
import os
import sys

from benchmarks import offline, work

offline.require_offline()
os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"

import ray  # noqa: E402
from ray import tune  # noqa: E402

SPACE = {name: tune.uniform(0, 1) for name in work.FOUR_PARAMETERS}
if "RAY_ADDRESS" in os.environ:
    work.join_ray()
else:
    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)


def fit(fn, trials, space=SPACE, scheduler=None, **run_options):
    settings = tune.TuneConfig(
        metric="loss", mode="min", num_samples=trials, reuse_actors=True, scheduler=scheduler
    )
    where = tune.RunConfig(name="run", storage_path=work.FOLDER, verbose=0, **run_options)
    results = tune.Tuner(fn, param_space=space, tune_config=settings, run_config=where).fit()
    assert not results.errors


def one():
    fit(lambda config: {"loss": 0.0}, 1)


def empty():
    fit(lambda config: {"loss": work.stamp()}, work.EMPTY_TRIALS)


def _scheduler(rule):
    if rule == "median":
        # By default the rule counts seconds, and would decide nothing in a trial's first minute. It
        # would also pause the first trials, which have no checkpoint, until others have caught up.
        return tune.schedulers.MedianStoppingRule(
            "training_iteration", grace_period=1, min_time_slice=math.inf
        )
    return tune.schedulers.ASHAScheduler(max_t=work.REPORTS, reduction_factor=3)


def reports(rule="asha"):
    def fn(config):
        for _ in range(work.REPORTS):
            tune.report({"loss": work.stamp()})

    fit(fn, work.REPORTING_TRIALS, scheduler=_scheduler(rule))


def noisy_reports(rule="asha"):
    def fn(config):
        for loss in work.noisy_curve(config["curve"]):
            tune.report({"loss": loss})

    fit(fn, 1, {"curve": tune.grid_search(range(work.REPORTING_TRIALS))}, _scheduler(rule))


def memory():
    fit(lambda config: {"loss": work.hold()}, 2)


def restart():
    def fn(config):
        return {"loss": work.nap()}

    path = f"{work.FOLDER}/run"
    if tune.Tuner.can_restore(path):
        tune.Tuner.restore(path, fn).fit()
    else:
        fit(fn, 10_000)


def fashion():
    def fn(config, data):
        return {"loss": -work.fashion(config["setting"], data)}

    space = {"setting": tune.grid_search(work.FASHION)}
    fit(tune.with_parameters(fn, data=work.fashion_data()), 1, space)


def population():
    """The class form with a reused actor is Ray's quickest; it keeps two checkpoints a member."""
    import numpy as np

    class Member(tune.Trainable):
        """One member of the population."""

        def setup(self, config):
            self.weights = work.population_state()

        def reset_config(self, config):
            self.config = config
            self.weights = work.population_state()
            return True

        def step(self):
            return {"loss": work.population_step(self.weights, self.config)}

        def save_checkpoint(self, folder):
            np.save(f"{folder}/weights.npy", self.weights)

        def load_checkpoint(self, folder):
            self.weights = np.load(f"{folder}/weights.npy")

    pbt = tune.schedulers.PopulationBasedTraining(
        "training_iteration", perturbation_interval=1, hyperparam_mutations=SPACE, synch=True
    )
    keep = tune.CheckpointConfig(num_to_keep=2, checkpoint_at_end=True)
    fit(
        Member,
        work.MEMBERS,
        scheduler=pbt,
        checkpoint_config=keep,
        stop={"training_iteration": work.ROUNDS},
    )


def race(seed):
    import numpy as np
    import torch

    from benchmarks import small_net

    def fn(config, arrays):
        data = [[torch.from_numpy(array) for array in pair] for pair in arrays]
        model, optimizer = small_net.make(config)
        for _ in range(small_net.STEPS):
            accuracy = work.note_accuracy(small_net.step(model, optimizer, data))
            tune.report({"loss": -accuracy})

    np.random.seed(int(seed))
    # Ray shares numpy arrays between its workers without copying them.
    arrays = [[tensor.numpy() for tensor in pair] for pair in work.fashion_data()]
    asha = tune.schedulers.ASHAScheduler(max_t=small_net.STEPS)
    fit(tune.with_parameters(fn, arrays=arrays), -1, small_net.space(tune), asha)


globals()[sys.argv[1]](*sys.argv[2:])
