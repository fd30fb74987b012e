"""Which sweep a command leads to, and which output folder a trial gets."""

import shutil
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf

from budwood.integrations._hydra.composer import Composer
from budwood.integrations._hydra.folders import SweepFolders, use_own_output_folder
from budwood.integrations._hydra.identity import Identity, identify
from budwood.integrations._hydra.settings import read_settings
from budwood.integrations._hydra.space import read_space

FIRST = Identity({}, {}, {"the config's x": "1"}, {})
SECOND = Identity({}, {}, {"the config's x": "2"}, {})


def config_with(folder, subdir="0"):
    setup_globals()
    hydra = {"job": {"name": "app"}, "sweep": {"dir": folder, "subdir": subdir}}
    return OmegaConf.create({"hydra": hydra})


@pytest.fixture
def sweep(tune):
    """Chooses the folders as a command does, and runs one trial there."""

    def call(folder, identity):
        folders = SweepFolders(config_with(folder), identity, path=None)
        tune(lambda config: 0.0, trials=1, path=folders.run, backend="inline")
        return folders

    return call


def test_two_sweeps_that_start_at_one_time_get_a_folder_each_and_find_it_again(sweep):
    identities = [FIRST, SECOND, FIRST, SECOND]
    names = [sweep("${now:out}", identity).sweep.name for identity in identities]
    assert names == ["out", "out-2", "out", "out-2"]


def test_a_sweep_whose_folder_was_deleted_starts_afresh(sweep):
    old = sweep("${now:%f}", FIRST)
    shutil.rmtree(old.sweep)
    new = sweep("${now:%f}", FIRST)
    assert sweep("${now:%f}", FIRST).sweep == new.sweep != old.sweep


def test_a_folder_with_a_fixed_name_is_not_given_to_another_sweep(sweep):
    sweep("out", FIRST)
    with pytest.raises(ValueError, match=r"the config's x.*hydra.sweeper.path=out/budwood"):
        sweep("out", SECOND)


def test_a_path_leads_to_the_sweep_that_it_names_with_a_warning(sweep, capsys):
    old = sweep("${now:%f}", FIRST)
    config = config_with("elsewhere")
    SweepFolders(config, SECOND, old.run)
    assert config.hydra.sweep.dir == str(old.sweep)
    assert "differs from the sweep's last one in: the config's x" in capsys.readouterr().err
    # No trial has started for the second call, so the sweep is still that of the first.
    assert sweep("${now:%f}", FIRST).sweep == old.sweep


def test_a_trial_keeps_its_output_folder_and_shares_it_with_no_other():
    def subdir_of(trial, is_retraining=False):
        config = config_with("out", subdir="x=1")
        Path(trial).mkdir(exist_ok=True)
        use_own_output_folder(config, Path(trial), is_retraining)
        return config.hydra.sweep.subdir

    assert [subdir_of(trial) for trial in "abab"] == ["x=1", "x=1-2", "x=1", "x=1-2"]
    assert subdir_of("scratch", is_retraining=True) == "../scratch/outputs"


def identity_now():
    with initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        config = compose("config", ["hydra/sweeper=budwood"], return_hydra_config=True)
        composer = Composer(GlobalHydra.instance().config_loader(), config)
        space = read_space({}, ["model=a,b", "x=1,2"], composer.options_of_group)
        return identify(config_with, config, read_settings(config), space, composer)


def test_swept_groups_and_the_environment_count_but_a_swept_default_does_not(monkeypatch):
    config = "{{defaults: [model: a, _self_], x: {}, data: '${{oc.env:DATA,here}}'}}"
    Path("config.yaml").write_text(config.format(0))
    Path("model").mkdir()
    Path("model/a.yaml").write_text("size: 1")
    Path("model/b.yaml").write_text("size: 2")
    before = identity_now()

    Path("config.yaml").write_text(config.format(5))
    Path("model/b.yaml").write_text("size: 3")
    monkeypatch.setenv("DATA", "there")
    differences = identity_now().differences_from(before)
    assert differences == "the config's model, the environment variable DATA"
