"""The snippet on a trial's page runs, and fits what the trial has saved."""

import shutil

import numpy as np
import pytest
import torch

import budwood as bw
from budwood.dashboard.loading import checkpoint_facts

X = np.arange(40.0).reshape(20, 2)


def run_snippet(trial):
    variables = {}
    exec(checkpoint_facts(trial)["snippet"], variables)
    return variables


def test_state_dicts_files_and_odd_names_are_loaded(train):
    def function(config):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        file = bw.context().dir / "words.txt"
        file.write_text("hello")
        odd = {"class": [1], "state": [2], "a'\"\n{b}": [3]}
        for _ in bw.steps(1, model=model, optimizer=optimizer, file=file, **odd):
            bw.report(loss=1)

    job = train(function, backend="inline")
    variables = run_snippet(job)
    model = torch.nn.Linear(2, 1)
    model.load_state_dict(variables["model_state"])
    torch.optim.SGD(model.parameters(), 1).load_state_dict(variables["optimizer_state"])
    assert variables["file"].read_text() == "hello"
    assert [variables[name] for name in ("saved_class", "saved_state", "a____b_")] == [
        [1],
        [2],
        [3],
    ]


def test_a_trial_with_no_score_loads_its_latest_checkpoint(tune):
    def function(config):
        bw.report(other=1, checkpoint={"weights": [1]})
        if config["x"]:
            raise ValueError("no luck")
        bw.report(loss=1)

    run = tune(function, {"x": bw.grid([0, 1])}, backend="inline")
    with_checkpoint = [trial for trial in run.trials if trial.latest_checkpoint]
    assert with_checkpoint
    for trial in with_checkpoint:
        assert run_snippet(trial)["weights"] == [1]


def test_a_checkpoint_at_a_url_is_not_downloaded_until_the_snippet_runs(train, tmp_path):
    def function(config):
        bw.report(loss=1, checkpoint={"weights": [1]})

    job = train(function, checkpoint_url=(tmp_path / "remote").as_uri())
    shutil.rmtree(job.checkpoint.path)
    [(_, place)] = checkpoint_facts(job)["places"]
    assert place in [file.as_uri() for file in tmp_path.glob("remote/**/*.tar")]
    assert run_snippet(job)["state"] == {"weights": [1]}


@pytest.mark.slow
@pytest.mark.parametrize("is_cv", [False, True])
@pytest.mark.parametrize("name", ["xgboost", "lightgbm"])
def test_boosters_are_ready_to_predict(train, name, is_cv):
    library = pytest.importorskip(name)
    report = pytest.importorskip(f"budwood.integrations.{name}").Report

    def function(config):
        data = (library.DMatrix if name == "xgboost" else library.Dataset)(X, X[:, 0])
        options = {"callbacks": [report()]}
        if is_cv:
            options |= {"nfold": 2, "stratified": False}
        elif name == "xgboost":
            options["evals"] = [(data, "valid")]
        else:
            options["valid_sets"] = [data]
        (library.cv if is_cv else library.train)({"verbosity": 0}, data, 2, **options)

    variables = run_snippet(train(function))
    [model, *_] = variables["models"] if "models" in variables else [variables["model"]]
    predictions = model.predict(library.DMatrix(X) if name == "xgboost" else X)
    assert np.shape(predictions)[-1] == len(X)
