import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import budwood as bw
from tests.helpers import PauseEveryStep

THREE = {"x": bw.grid([1, 2, 3])}


def replace_model():
    Path(f"new-{bw.context().trial_id}").write_text("")
    os.replace(f"new-{bw.context().trial_id}", "model")


WRITERS = {
    "open": ("model", lambda: open("model", "wb").close()),
    "Path": ("model", lambda: Path("model").write_text("")),
    "absolute": ("model", lambda: Path("model").absolute().write_text("")),
    "replace": ("model", replace_model),
    "savez": ("model.npz", lambda: np.savez("model", np.zeros(1))),
    "torch": ("model.pt", lambda: torch.save({}, "model.pt")),
}


@pytest.mark.parametrize("way", WRITERS)
def test_a_file_that_several_trials_overwrite_is_named_once(tune, capfd, way):
    name = WRITERS[way][0]
    tune(lambda config: WRITERS[way][1]() or 0, THREE)
    (warning,) = capfd.readouterr().err.splitlines()
    assert f"another trial writes {name!r} too" in warning
    assert 'working_dir="trial"' in warning


def test_files_that_do_no_harm_bring_no_warning(tune, capfd):
    def fn(config):
        for _ in bw.steps(2, state={}):
            Path(f"model-{config['x']}").write_text("")
            (bw.context().dir / "model").write_text("")
            with open("results", "a") as results, open(os.devnull, "w"):
                results.write("a line\n")
            bw.report(loss=0)
        os.chdir(bw.context().dir)
        Path("model").write_text("")
        assert pickle.loads(pickle.dumps(open))("model").read() == ""

    run = tune(fn, THREE, scheduler=PauseEveryStep())
    assert [trial.status for trial in run.trials] == ["completed"] * 3
    assert capfd.readouterr().err == ""


def test_only_a_few_shared_files_are_named(tune, capfd):
    tune(lambda config: sum(Path(f"{number}").write_text("") for number in range(20)), THREE)
    assert len(capfd.readouterr().err.splitlines()) == 3


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with data in it and beside it, and with what an earlier run has left."""
    files = {"beside": "1", "project/data/train": "2", "project/out/model": "old"}
    files |= {f"project/images/{number}": "3" for number in range(101)}
    files |= {"project/notes": "old "}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.chdir("project")
    return tmp_path / "project"


def test_each_trial_can_work_in_its_own_folder_and_still_read(tune, capfd, project):
    @bw.once
    def data_path():
        return os.path.abspath("data/train")

    def fn(config):
        own = str(config["x"])
        for step in bw.steps(2, state={}):
            if step == 0:
                Path("out/model").write_text(own)
                subprocess.run(f"echo {own} > out/by-program", shell=True, check=True)
                with open("notes", "a") as notes:
                    notes.write(own)
            names = ["../beside", "data/train", data_path(), "images/7", "out/model"]
            bw.report(loss=0, read="".join(Path(name).read_text() for name in names))

    run = tune(fn, THREE, scheduler=PauseEveryStep(), working_dir="trial", path="run", parallel=1)
    for trial, own in zip(run.trials, "123", strict=True):
        assert [entry["read"] for entry in trial.history] == [f"1223{own}"] * 2
        left = sorted(str(path.relative_to(trial.dir)) for path in trial.dir.rglob("*"))
        assert left == ["notes", "out", "out/by-program", "out/model"]
        assert (trial.dir / "notes").read_text() == f"old {own}"
    assert sorted(os.listdir("run/trials")) == ["0", "1", "2"]
    assert (Path("out/model").read_text(), Path("notes").read_text()) == ("old", "old ")
    assert capfd.readouterr().err == ""


def test_what_trials_still_share_in_their_own_folders_is_named(tune, capfd, project):
    os.utime("out/model", (0, 0))

    def fn(config):
        Path("images/index").write_text("")
        return subprocess.call("echo new > out/model", shell=True)

    tune(fn, THREE, working_dir="trial", parallel=1)
    changed, shared = capfd.readouterr().err.splitlines()
    assert "'out/model' in the driver's working directory changed" in changed
    assert "another trial writes 'images/index' too" in shared
    assert "working_dir" not in shared


def test_a_working_directory_that_is_not_on_offer_is_refused(tune):
    with pytest.raises(ValueError, match=r"working_dir must be .*'trial'.*'out'"):
        tune(lambda config: 0, working_dir="out")
    with pytest.raises(ValueError, match="working_dir needs worker processes"):
        tune(lambda config: 0, working_dir="trial", backend="inline")
