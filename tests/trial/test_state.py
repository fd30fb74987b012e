import collections
import os
import random
import shutil
import tempfile
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris
from sklearn.linear_model import SGDClassifier
from sklearn.neural_network import MLPClassifier

import budwood as bw
from tests.helpers import PauseEveryStep, column, essence, query

IRIS = load_iris(return_X_y=True)


def with_torch(config):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), lr=config.get("lr", 0.1))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    valid, generator = torch.randn(8, 4), torch.Generator().manual_seed(1)
    for _ in bw.steps(5, model=model, optimizer=optimizer, schedule=schedule, rng=generator):
        optimizer.zero_grad()
        model(torch.randn(8, 4) + torch.rand(4, generator=generator)).square().mean().backward()
        optimizer.step()
        schedule.step()
        model.eval()  # Never undone: a resume must bring back this slip too.
        bw.report(loss=model(valid).square().mean(), lr=optimizer.param_groups[0]["lr"])


def with_numpy(config):
    weights, rng, own = np.random.rand(3, 2).T, np.random.default_rng(1), random.Random(2)
    legacy, recent = np.random.RandomState(3), collections.deque(maxlen=2)
    for _ in bw.steps(5, weights=weights, rng=rng, own=own, legacy=legacy, recent=recent):
        weights += rng.normal() + own.gauss() + legacy.randn() + np.random.randn() + random.gauss()
        recent.append(weights.sum())
        bw.report(loss=sum(recent))


def with_sklearn(config):
    models = {"sgd": SGDClassifier(alpha=config.get("alpha", 0.01)), "mlp": MLPClassifier(5)}
    sgd, mlp = models.values()
    for _ in bw.steps(5, models=models):
        sgd.partial_fit(*IRIS, classes=[0, 1, 2])
        mlp.partial_fit(*IRIS, classes=[0, 1, 2])
        bw.report(loss=mlp.loss_ + sgd.coef_.sum(), alpha=sgd.alpha)


def with_containers(config):
    shared, alias = np.zeros(2), np.zeros(2)
    state = {"alias": alias, "new": shared, "twin": shared, 3: (1, [2]), "model": None, "gone": 1}
    for step in bw.steps(5, state=state):
        alias += 1
        state["new"] = state["new"] + 2
        state["model"] = state["model"] or torch.nn.Linear(1, 1)
        total = state.pop("gone", 0) + state["model"].bias.item() + shared.sum() + state[3][1][0]
        state[step, "key"] = np.float32(step)
        bw.report(loss=total + state["alias"].sum() + state["new"].sum(), keys=len(state))


def with_a_folder(config):
    folder = bw.context().dir / "work"
    folder.mkdir(exist_ok=True)
    (folder / "stale").touch()
    for step in bw.steps(5, folder=folder):
        if step == 0:
            (folder / "stale").unlink()
        (folder / f"{step}.txt").write_text(str(random.random()))
        bw.report(loss=sum(float(file.read_text() or 99) for file in sorted(folder.iterdir())))


def by_hand(config):
    saved = bw.last_checkpoint()
    total = float((saved["folder"] / "total").read_text()) if saved else 0
    for step in range(saved["step"] + 1 if saved else 0, 5):
        total += random.random()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "total").write_text(repr(total))
            bw.report(loss=total, checkpoint={"step": step, "folder": Path(folder)})


def by_hand_in_two_calls(config):
    state = bw.last_checkpoint() or {"step": 0, "total": 0}
    while state["step"] < 5:
        state = {"step": state["step"] + 1, "total": state["total"] + random.random()}
        bw.report(loss=state["total"])
        bw.report(checkpoint=lambda state=state: state)


def with_a_report_above_the_loop(config):
    bw.report(baseline=random.random())
    state = {"total": 0}
    for step in bw.steps(4, state=state):
        state["total"] += step + random.random()
        yield state["total"]


def with_a_suggestion(config):
    state = {"total": bw.suggest("start", bw.uniform(0, 1))}
    for step in bw.steps(5, state=state):
        state["total"] += bw.suggest(f"rate{step // 2}", bw.uniform(0, 1))
        bw.report(loss=state["total"])


@pytest.mark.parametrize(
    "fn",
    [
        with_torch,
        with_numpy,
        with_sklearn,
        with_containers,
        with_a_folder,
        by_hand,
        by_hand_in_two_calls,
        with_a_report_above_the_loop,
        with_a_suggestion,
    ],
)
def test_a_paused_trial_gives_the_same_numbers_as_an_unbroken_one(tune, backend, fn):
    options = {"trials": 1, "backend": backend}
    unbroken, paused = tune(fn, **options), tune(fn, scheduler=PauseEveryStep(), **options)
    assert len(query(paused.path, "SELECT * FROM decisions WHERE action = 'resume'")) >= 3
    assert column(paused.best, "step") == [1, 2, 3, 4, 5]
    assert essence(paused) == essence(unbroken)


def test_libraries_that_a_trial_imports_late_are_seeded_too(scripts):
    scripts.run("""
        import importlib

        def fn(config):
            numpy, torch = map(importlib.import_module, ["numpy", "torch"])
            return numpy.random.rand() + torch.rand(1).item()

        for parallel in (1, 2):
            space = {"x": bw.grid([1, 2])}
            bw.tune(fn, space, minimize="loss", seed=0, parallel=parallel, path=f"run{parallel}")
    """)
    assert essence(bw.load("run1")) == essence(bw.load("run2"))


def test_the_last_iteration_and_a_break_are_saved_as_they_were(tune, backend):
    def fn(config):
        state = {"step": None}
        for step in bw.steps(4, state=state):
            state["step"] = step
            bw.report(loss=step)
            if step == config["break_at"]:
                break
        state["step"] = "changed afterwards"
        bw.report(test=1)

    run = tune(fn, {"break_at": bw.grid([None, 2])}, backend=backend)
    for trial, last in zip(run.trials, (3, 2), strict=True):
        assert trial.latest_checkpoint.load() == {"state": {"step": last}}
        assert trial.latest_checkpoint.step == len(trial.history) == last + 1
        assert trial.history[-1]["test"] == 1
        assert trial.checkpoint.load() == {"state": {"step": 0}}


def test_a_step_that_raises_is_not_saved(train):
    def fn(config):
        state = {}
        for step in bw.steps(4, state=state):
            state["step"] = step
            assert step < 2

    with pytest.raises(bw.RunFailed) as failure:
        train(fn, checkpoint_every=0)
    assert failure.value.run.best.latest_checkpoint.load() == {"state": {"step": 1}}


def test_a_returned_score_has_the_last_state(tune):
    def looping(config):
        state = {}
        for step in bw.steps(3, state=state):
            state["step"] = step
        return 1

    def reporting(config):
        for step in range(3):
            bw.report(loss=step, checkpoint=lambda step=step: {"state": {"step": step}})
        return 1

    for fn in (looping, reporting):
        best = tune(fn).best
        assert (best.score, best.step, best.checkpoint.load()) == (1, 3, {"state": {"step": 2}})


def test_a_dict_given_inside_the_loop_is_taken_as_it_was(train):
    def fn(config):
        extra = np.zeros(1)
        for _ in bw.steps(2, state={"a": 1}):
            bw.report(checkpoint={"extra": extra})
            extra += 1

    loaded = train(fn).checkpoint.load()
    assert (loaded["state"], loaded["extra"].tolist()) == ({"a": 1}, [1])


def test_a_trial_that_never_asks_for_its_checkpoint_is_stopped_not_paused(tune):
    def fn(config):
        for step in range(3):
            bw.report(loss=1, checkpoint={"step": step})

    assert tune(fn, scheduler=PauseEveryStep()).best.status == "stopped"


@pytest.mark.parametrize("value", [1, 0.5, "text", (1,), None, len, {"lock": threading.Event()}])
def test_what_cannot_be_restored_in_place_is_refused(value):
    with pytest.raises(TypeError, match=r"bw.steps cannot (restore|save) best="):
        bw.steps(3, best=value)


@pytest.mark.parametrize("fn", [with_torch, with_numpy, with_a_folder, by_hand])
def test_start_from_goes_on_where_another_run_left_off(train, fn):
    half = train(fn, max_steps=2, path="half")
    shutil.copytree(half.latest_checkpoint.path, "copied")
    whole = column(train(fn), "loss")
    for source in (half.latest_checkpoint, "copied"):
        rest = train(fn, start_from=source, seed=9)
        assert (column(rest, "step"), column(rest, "loss")) == ([3, 4, 5], whole[2:])


def test_start_from_keeps_the_new_configurations_settings(train, tune):
    half = train(with_torch, {"lr": 0.1}, max_steps=2)
    run = tune(with_torch, {"lr": bw.grid([0.1, 0.4])}, start_from=half.checkpoint)
    assert column(run.trials[0], "lr") == pytest.approx([0.05, 0.025, 0.025])
    assert column(run.trials[1], "lr") == pytest.approx([0.2, 0.1, 0.1])
    half = train(with_sklearn, {"alpha": 0.01}, max_steps=2)
    assert (
        column(train(with_sklearn, {"alpha": 0.5}, start_from=half.checkpoint), "alpha")
        == [0.5] * 3
    )


def test_a_run_does_not_depend_on_the_source_of_start_from(train):
    def fn(config):
        state = {"count": 0}
        for _ in bw.steps(4, state=state):
            assert not os.path.exists("broken")
            state["count"] += 1
            bw.report(state, inherited=bw.context().inherited)

    source = train(fn, max_steps=2, path="source")
    Path("broken").touch()
    with pytest.raises(bw.RunFailed):
        train(fn, start_from=source.checkpoint, path="job")
    shutil.rmtree("source")
    os.remove("broken")
    job = train(fn, path="job")
    assert (column(job, "count"), column(job, "inherited")) == ([3, 4], [True, True])


def test_a_start_that_cannot_work_is_explained(train):
    source = train(with_numpy, max_steps=2, path="source").checkpoint
    with pytest.raises(bw.RunFailed, match="never takes it up"):
        train(lambda config: 1, start_from=source)
    with pytest.raises(bw.RunFailed, match=r"given 'model'.* holds only: weights"):
        train(with_torch, start_from=source)
    with pytest.raises(bw.RunFailed, match=r"reshaped: weights from \(2, 3\) to \(9,\).* inherit="):
        train(lambda config: list(bw.steps(3, weights=np.zeros(9))), start_from=source)
    with pytest.raises(ValueError, match="is not a checkpoint"):
        train(with_numpy, start_from="source")
    with pytest.raises(bw.StorageError, match="no checkpoint at"):
        train(with_numpy, start_from="nowhere")


class Trainer:
    def __init__(self):
        self.model = torch.nn.Linear(2, 1)
        self.part = types.SimpleNamespace(owner=self, count=np.zeros(1))


def test_what_a_plain_object_holds_is_restored_in_place_too(train):
    def fn(config):
        trainer = Trainer()
        optimizer, count = torch.optim.SGD(trainer.model.parameters(), 0.1), trainer.part.count
        for _ in bw.steps(4, trainer=trainer, optimizer=optimizer):
            assert trainer.part.owner is trainer
            trainer.model(torch.ones(2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            count += 1
            bw.report(loss=trainer.model.bias + count[0])

    paused = train(fn, minimize="loss", scheduler=PauseEveryStep())
    assert column(paused, "loss") == column(train(fn), "loss")


def test_the_loop_knows_how_many_steps_are_left(train):
    def fn(config):
        loop = bw.steps(5, state={"a": 1})
        for _ in loop:
            bw.report(left=len(loop))

    train(fn, max_steps=2, path="job")
    assert column(train(fn, path="job"), "left") == [2, 2, 3, 3, 3] and len(bw.steps(7)) == 7


def test_repeats_from_one_checkpoint_draw_different_numbers(train, tune):
    def walk(config):
        position = np.zeros(1)
        for _ in bw.steps(3, position=position):
            position += np.random.rand()
            bw.report(loss=position[0])

    start = train(walk, max_steps=1, backend="inline").checkpoint
    options = {"start_from": start, "score": "last", "backend": "inline"}
    run = tune(walk, {"x": bw.grid([1])}, repeats=3, **options)
    assert len({trial.score for trial in run.trials}) == 3
    assert run.trials[0].score == train(walk, minimize="loss", **options).score
