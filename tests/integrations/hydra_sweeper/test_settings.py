"""The node `hydra.sweeper`, as the options of a run."""

import inspect

import pytest
from omegaconf import OmegaConf

import budwood as bw
from budwood.integrations._hydra.settings import read_settings, with_setting_names
from hydra_plugins.budwood_sweeper import SETTINGS


def settings_of(launcher="hydra.BasicLauncher", **given):
    hydra = {"sweeper": SETTINGS | given, "launcher": {"_target_": launcher}}
    return read_settings(OmegaConf.create({"hydra": hydra}))


def test_the_plugin_has_the_defaults_of_tune():
    parameters = inspect.signature(bw.tune).parameters
    for name in SETTINGS.keys() & parameters.keys():
        default = parameters[name].default
        assert SETTINGS[name] == ([] if default == () else default), name


def test_there_are_20_trials_unless_something_else_ends_the_sweep():
    givens = [{}, {"n_trials": 5, "seconds": 9}, {"seconds": 9}, {"searcher": "grid"}]
    assert [settings_of(**given).options.trials for given in givens] == [20, 5, None, None]


def test_options_may_be_lists_and_objects():
    scheduler = ["median", {"_target_": "budwood.Target", "value": 0.5}]
    options = settings_of(scheduler=scheduler, workers=[1, 2], n_jobs=-1).options
    assert isinstance(options.scheduler[1], bw.Target)
    assert (options.workers, options.parallel) == ((1, 2), None)


def test_a_budget_does_not_tell_sweeps_apart_but_a_seed_does():
    plain = settings_of().defining
    assert settings_of(n_trials=9, n_jobs=3, seconds=5, gpus=1).defining == plain
    for given in ({"seed": 1}, {"study_name": "b"}, {"direction": "maximize"}):
        assert settings_of(**given).defining != plain


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        ({"sampler": {"seed": 3}}, "hydra.sweeper.seed=3"),
        ({"sampler": {"_target_": "optuna.samplers.CmaEsSampler"}}, "as hydra.sweeper.searcher"),
        ({"storage": "sqlite:///a.db"}, "hydra.sweeper.path"),
        ({"search_space": {"x": {"type": "int"}}}, "hydra.sweeper.params"),
        ({"custom_search_space": "app.space"}, "bw.suggest"),
        ({"launcher": "plugins.JoblibLauncher"}, "hydra/launcher=basic"),
        ({"backend": "ray"}, "leave it out"),
        ({"working_dir": "trial"}, "hydra.job.chdir"),
        ({"trials": 5}, "hydra.sweeper.n_trials"),
        ({"n_trails": 5}, "Did you mean 'n_trials'"),
        ({"n_trials": 0}, "hydra.sweeper.n_trials must be"),
        ({"direction": "max"}, "'minimize' or 'maximize'"),
        ({"metric": ["a", "b"]}, "one direction for each metric"),
    ],
)
def test_a_setting_that_cannot_be_followed_gets_its_cure(given, cure):
    with pytest.raises(ValueError, match=cure):
        settings_of(**given)


def test_messages_name_the_settings():
    text = with_setting_names("gpus must be a number, and parallel=3 cannot fit model.seed=1")
    assert text == (
        "hydra.sweeper.gpus must be a number, and hydra.sweeper.n_jobs=3 cannot fit model.seed=1"
    )
