"""Training on tomorrow's data from today's checkpoint: `start_from` with `inherit`."""

import copy
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import budwood as bw
from budwood.torch import Embedding, backward
from tests.helpers import column, first_time

UPDATE = "weights+optimizer"
MONDAY = {"user": torch.tensor([1, 2, 3, 1, 2, 3]), "y": torch.arange(6.0).double()}
TUESDAY = {"user": torch.tensor([3, 4, 5, 4, 3, 1]), "y": -torch.arange(6.0).double()}


class Net(nn.Module):
    """With `has_genre`, every parameter has another position, and `top` is wider."""

    def __init__(self, has_genre=False, dim=2, rule="adam"):
        super().__init__()
        torch.manual_seed(0)
        if has_genre:
            self.gate = nn.Linear(3, 3)
            self.genre = Embedding(3, std=1)
        self.user = Embedding(dim, optimizer=rule, std=1)
        self.top = nn.Linear(dim + 3 * has_genre, 2)
        self.head = nn.Linear(2, 1)
        self.double()

    def forward(self, data):
        vectors = [self.user(data["user"])]
        if hasattr(self, "genre"):
            vectors.append(self.gate(self.genre(data["user"] % 2)))
        predicted = self.head(self.top(torch.cat(vectors, 1)).tanh())
        return (predicted[:, 0] - data["y"]).square().mean()


def build(config):
    model = Net(**config.get("net", {}))
    optimizer = getattr(torch.optim, config.get("optimizer", "Adam"))(model.parameters(), 0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)


def fit(config, data, at_start=None, each=None):
    model, optimizer, schedule = build(config)
    objects = {"model": model, "optimizer": optimizer, "schedule": schedule}
    named = {name: objects[name] for name in config.get("named", objects)}
    for epoch in bw.steps(2, **named):
        if epoch == 0 and at_start:
            at_start(model, optimizer)
        for batch in bw.batches(data, batch_size=2, shuffle=False):
            if each:
                each(batch)
            backward(model, model, batch)
            optimizer.step()
        bw.report(lr=schedule.get_last_lr()[0])
        schedule.step()


def numbers(state):
    order = state["user.ids"].argsort()
    keys = ["top.weight", "top.bias", "head.weight", "head.bias"]
    tensors = [state["user.weight"][order], *(state[key] for key in keys)]
    return torch.cat([tensor.flatten() for tensor in tensors]).tolist()


def trained(job):
    return numbers(job.latest_checkpoint.load()["model"])


def in_plain_python(config, days):
    """One model and one optimizer go through all the days, and each day's rate starts anew."""
    model, optimizer, _ = build(config)
    for data in days:
        for rate in (0.1, 0.05):
            optimizer.param_groups[0]["lr"] = rate
            for start in (0, 2, 4):
                optimizer.zero_grad()
                model({name: each[start : start + 2] for name, each in data.items()}).backward()
                optimizer.step()
    return model, optimizer


@pytest.fixture
def day(train):
    def call(data, config=None, fn=fit, after=None, **options):
        if after is not None:
            options = {"start_from": after.latest_checkpoint, "inherit": UPDATE} | options
        return train(fn, config, args={"data": data}, **{"backend": "inline"} | options)

    return call


@pytest.fixture(scope="module")
def monday_with(tmp_path_factory):
    """Returns the job that has trained on Monday's data. The tests share it, as none changes it."""
    jobs = {}

    def call(config):
        if str(config) not in jobs:
            path = tmp_path_factory.mktemp("monday")
            options = {"path": path, "backend": "inline", "quiet": True, "seed": 0}
            jobs[str(config)] = bw.train(fit, config, args={"data": MONDAY}, **options).best
        return jobs[str(config)]

    return call


@pytest.fixture
def monday(monday_with):
    return monday_with({})


@pytest.fixture
def warned(capfd):
    """Returns a function that gives the warnings since its last call."""
    return lambda: capfd.readouterr().err.rstrip()


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"named": ["schedule", "model"]},
    ],
    ids=str,
)
def test_daily_updates_equal_one_plain_loop_over_the_days(day, monday_with, warned, config):
    tuesday = day(TUESDAY, config, after=monday_with(config))
    wednesday = day(MONDAY, config, after=tuesday)
    model, _ = in_plain_python(config, [MONDAY, TUESDAY, MONDAY])
    assert trained(wednesday) == pytest.approx(numbers(model.state_dict()), abs=1e-12)
    assert (column(wednesday, "step"), column(wednesday, "lr")) == ([1, 2], [0.1, 0.05])
    assert wednesday.latest_checkpoint.version == 6
    assert (wednesday.inexact, warned()) == (None, "")


def test_counters_start_afresh_and_an_optimizer_is_found_if_the_loop_begins_later(day, warned):
    def patient(config, data):
        model, optimizer, _ = build(config)
        best = float("inf")
        counts = {"epochs": 0}
        steps = bw.steps(2, model=model, counts=counts)
        for _ in steps:
            updates = optimizer.state[model.head.bias].get("step", 0)
            bw.report(best=best, epochs=counts["epochs"], updates=updates)
            model(data).backward()
            optimizer.step()
            best = 0.0
            counts["epochs"] += 1

    first_step = day(TUESDAY, fn=patient, after=day(MONDAY, fn=patient)).history[0]
    assert [first_step[name] for name in ("best", "epochs", "updates")] == [float("inf"), 0, 2]
    assert warned() == ""


@pytest.mark.parametrize(
    "config", [{"named": ["model"]}, {"named": ["model"], "optimizer": "Adagrad"}], ids=str
)
def test_an_added_feature_keeps_all_that_fits_by_name(day, monday_with, warned, config):
    seen = []
    peek = partial(fit, at_start=lambda *objects: seen.append(copy.deepcopy(objects)))
    wider = config | {"net": {"has_genre": True}}
    day(TUESDAY, wider, peek, after=monday_with(config))

    [(model, optimizer)] = seen
    old_model, old_optimizer = in_plain_python(config, [MONDAY])
    built = Net(has_genre=True)
    moment = "sum" if "optimizer" in config else "exp_avg"
    equal = partial(torch.allclose, atol=1e-12, rtol=0)
    assert equal(model.user.state_dict()["state"], old_model.user.state_dict()["state"])
    assert equal(model.top.weight, torch.cat([old_model.top.weight, built.top.weight[:, 2:]], 1))
    assert equal(model.gate.weight, built.gate.weight)
    for name in ("head.weight", "head.bias", "top.bias"):
        state = optimizer.state[model.get_parameter(name)]
        assert equal(state[moment], old_optimizer.state[old_model.get_parameter(name)][moment])
    old_moment = old_optimizer.state[old_model.top.weight][moment]
    assert equal(optimizer.state[model.top.weight][moment], nn.functional.pad(old_moment, (0, 3)))
    assert optimizer.state[model.gate.weight].get("step", 0) == 0

    message = warned()
    assert "new: model.genre, model.gate.weight, model.gate.bias; reshaped: model.top.w" in message
    assert "from (2, 2) to (2, 5)" in message
    assert "model.top.weight kept the old values" in message


def test_a_dropped_feature_and_another_size_start_afresh(day, warned):
    seen = []
    peek = partial(fit, at_start=lambda *objects: seen.append(copy.deepcopy(objects)))
    config = {"named": ["model"]}
    monday = day(MONDAY, config | {"net": {"has_genre": True}})
    day(TUESDAY, config | {"net": {"dim": 3}}, peek, after=monday)

    [(model, optimizer)] = seen
    assert len(model.user.state_dict()["ids"]) == 0
    assert torch.equal(model.top.weight, Net(dim=3).top.weight)
    assert model.top.weight not in optimizer.state
    assert optimizer.state[model.head.weight]["exp_avg"].shape == (1, 2)
    message = warned()
    assert "dropped: model.genre, model.gate.weight, model.gate.bias" in message
    assert message.endswith("These start afresh: model.user, model.top.weight")


def fit_features(config, data):
    """Each letter of a word names the same table. With no data, the tables stay as they came."""
    model = nn.ModuleDict()
    for word in config["tables"].split():
        model.update(dict.fromkeys(word, Embedding(2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in bw.steps(1 if data else 2, model=model):
        for name, ids in data.items():
            model[name](ids).sum().backward()
        optimizer.step()


@pytest.fixture(scope="module")
def with_features(tmp_path_factory):
    options = {"path": tmp_path_factory.mktemp("features"), "backend": "inline", "quiet": True}
    args = {"data": {"a": [1, 2], "b": [3]}}
    return bw.train(fit_features, {"tables": "a b"}, args=args, **options).best


@pytest.mark.parametrize("inherit", [UPDATE, "weights"])
def test_a_table_keeps_its_rows_when_a_new_feature_shares_it(day, with_features, warned, inherit):
    tuesday = day({}, {"tables": "ax yb"}, fit_features, after=with_features, inherit=inherit)
    old, new = with_features.checkpoint.load()["model"], tuesday.checkpoint.load()["model"]
    for name, source in zip("axyb", "aabb", strict=True):
        assert new[f"{name}.weight"].equal(old[f"{source}.weight"])
    assert warned().endswith("(new: model.x, model.y)")


@pytest.mark.parametrize("inherit", [UPDATE, "weights"])
def test_two_tables_that_become_one_keep_the_rows_of_the_first(day, with_features, warned, inherit):
    tuesday = day({}, {"tables": "ab"}, fit_features, after=with_features, inherit=inherit)
    assert tuesday.checkpoint.load()["model"]["b.ids"].tolist() == [1, 2]
    [warning] = warned().splitlines()
    assert "model.a, model.b are one layer now" in warning


@pytest.mark.parametrize(
    ("tables", "inherit", "message"),
    [
        ("b a", UPDATE, "in another order than start_from has: model.b, model.a."),
        ("b a", "state", "in another order than start_from has: model.b, model.a."),
        ("b c", UPDATE, "has moved into the place of a dropped one"),
    ],
)
def test_features_that_move_are_named(day, with_features, warned, tables, inherit, message):
    day({}, {"tables": tables}, fit_features, after=with_features, inherit=inherit)
    assert message in warned()


def test_another_optimizer_is_named(day, monday, warned):
    day(TUESDAY, {"optimizer": "SGD", "net": {"rule": "sgd"}}, after=monday)
    message = warned()
    assert "the state of optimizer, which was of the class Adam" in message
    assert "the rows of model.user, which had another optimizer" in message


def test_weights_alone_leave_the_optimizers_fresh(day, monday):
    seen = []
    peek = partial(fit, at_start=lambda *objects: seen.append(copy.deepcopy(objects)))
    day(TUESDAY, fn=peek, after=monday, inherit="weights")
    [(model, optimizer)] = seen
    assert numbers(model.state_dict()) == trained(monday)
    assert not optimizer.state and not model.user.state_dict()["state"].any()


def test_what_was_learned_and_is_not_inherited_is_named(day, warned):
    def with_more(config, data):
        model = nn.Linear(1, 1)
        model.index = {}
        average = np.zeros(3)
        vocabulary = {}
        for epoch in bw.steps(1, model=model, vocabulary=vocabulary):
            vocabulary["a"] = model.index["a"] = epoch
            average += 1

    day(TUESDAY, fn=with_more, after=day(MONDAY, fn=with_more))
    message = warned()
    assert "start as the function has built them: vocabulary." in message
    assert "changed average, model.index, but" in message


def test_a_model_class_keeps_its_rows_and_its_optimizer(day, warned):
    class Recommender(bw.Model):
        steps = 2

        def __init__(self, config, data):
            self.net, self.optimizer, _ = build(config)
            self.data = data

        def train(self):
            self.net(self.data).backward()
            self.optimizer.step()
            updates = self.optimizer.state[self.net.head.bias]["step"]
            return {"updates": updates, "rows": len(self.net.user.state_dict()["ids"])}

        def get_state(self):
            return {"net": self.net.state_dict(), "opt": self.optimizer.state_dict()}

        def set_state(self, state):
            self.net.load_state_dict(state["net"])
            self.optimizer.load_state_dict(state["opt"])

    tuesday = day(TUESDAY, fn=Recommender, after=day(MONDAY, fn=Recommender))
    assert (column(tuesday, "updates"), column(tuesday, "rows")) == ([3, 4], [5, 5])
    assert warned() == ""


def test_a_mid_step_checkpoint_starts_the_data_afresh(day):
    def fail_late(batch):
        assert batch.index < 5

    with pytest.raises(bw.RunFailed) as failure:
        day(MONDAY, fn=partial(fit, each=fail_late), checkpoint_every=0)
    monday = failure.value.run.best
    assert monday.latest_checkpoint.version == 5

    seen = []
    note_batch = partial(fit, each=lambda batch: seen.append((batch.index, batch.ids.tolist())))
    day(TUESDAY, fn=note_batch, after=monday)
    assert seen == list(enumerate([[0, 1], [2, 3], [4, 5]] * 2))


def test_an_error_in_the_first_step_never_leads_to_a_start_from_scratch(day, monday):
    def fail_once(batch):
        assert not first_time("failed")

    failing = partial(fit, each=fail_once)
    with pytest.raises(bw.RunFailed, match="AssertionError"):
        day(TUESDAY, fn=failing, after=monday, path="tuesday")
    continued = day(TUESDAY, fn=failing, path="tuesday")
    assert trained(continued) == trained(day(TUESDAY, after=monday))


def test_each_trial_of_a_search_starts_at_step_0(day, monday, tune):
    options = {"start_from": monday.checkpoint, "inherit": UPDATE, "backend": "inline"}
    space = {"optimizer": bw.grid(["Adam", "SGD"])}
    run = tune(fit, space, args={"data": TUESDAY}, minimize="lr", max_steps=1, **options)
    assert [column(trial, "step") for trial in run.trials] == [[1], [1]]


# What the user is told without `inherit`, and about its misuse.


@pytest.mark.parametrize(
    "options", [{"workers": 2}, {"strategy": bw.ParameterServer()}], ids=["all-reduce", "servers"]
)
def test_a_group_with_no_step_left_is_stopped(day, monday, options):
    options = options | {"backend": "local", "cpus": 0.2}
    tuesday = day(TUESDAY, after=monday, inherit="state", **options)
    assert tuesday.status == "stopped" and "bw.steps(2) had no step left" in tuesday.reason


def test_a_function_that_restores_by_hand_is_stopped_or_takes_the_weights_itself(day):
    def by_hand(config, data):
        state = bw.last_checkpoint() or (bw.inherited_weights() or {"total": 0}) | {"epoch": 0}
        while state["epoch"] < 2:
            state = {"epoch": state["epoch"] + 1, "total": state["total"] + 1}
            bw.report(total=state["total"], checkpoint=state)

    monday = day(MONDAY, fn=by_hand)
    assert day(TUESDAY, fn=by_hand, after=monday, inherit="state").status == "stopped"
    assert column(day(TUESDAY, fn=by_hand, after=monday), "total") == [3, 4]


def test_a_loop_with_no_step_left_does_not_pass_for_trained(day, monday, warned):
    def evaluate_after(config, data):
        fit(config, data)
        return {"score": 1}

    tuesday = day(TUESDAY, after=monday, inherit="state")
    assert tuesday.status == "stopped" and "bw.steps(2) had no step left" in tuesday.reason
    assert f'give inherit="{UPDATE}"' in warned()
    assert day(TUESDAY, fn=evaluate_after, after=monday, inherit="state").status == "completed"
    assert "had no step left" in warned()

    def restore_only(config, data):
        bw.steps(0, model=Net())

    assert day(TUESDAY, fn=restore_only, after=monday, inherit="state").status == "completed"
    assert warned() == ""


def test_a_model_that_differs_is_explained(day, monday, warned):
    wider = {"net": {"has_genre": True}}
    with pytest.raises(bw.RunFailed) as failure:
        day(TUESDAY, wider, after=monday, inherit="state")
    first_line = str(failure.value).splitlines()[0]
    assert "new: model.genre, model.gate.weight, model.gate.bias; reshaped: model.top" in first_line
    assert f'give inherit="{UPDATE}"' in first_line
    assert "mutation" not in first_line + warned()


def test_inherit_is_never_ignored(day, monday):
    with pytest.raises(ValueError, match="there is none: give start_from="):
        day(MONDAY, inherit=UPDATE)
    with pytest.raises(ValueError, match="inherit must be 'state' or 'weights' or"):
        day(MONDAY, inherit="optimizer")
    day(MONDAY, path="run")
    with pytest.raises(ValueError, match="choose a new path for each update"):
        day(TUESDAY, after=monday, path="run")
    with pytest.raises(bw.RunFailed, match="never takes them up"):
        day(TUESDAY, fn=lambda config, data: 1, after=monday)
    with pytest.raises(bw.RunFailed, match=r"no weights that start_from holds \(new: net\.user"):
        day(TUESDAY, fn=lambda config, data: list(bw.steps(1, net=Net())), after=monday)


def test_a_finished_job_says_that_its_records_have_changed(day, warned):
    Path("monday.csv").write_text("user,y\n1,0.5\n")
    Path("tuesday.csv").write_text("user,y\n2,0.5\n")
    day(bw.records("monday.csv"), path="run")
    with pytest.warns(match="the job is outdated"):
        day(bw.records("tuesday.csv"), path="run")
    message = warned()
    assert "args['data'] has changed" in message and f'inherit="{UPDATE}"' in message


def test_the_same_folder_never_gives_an_old_model_without_a_word(train, warned):
    def read(config, file):
        for _ in bw.steps(1, total=np.zeros(1)):
            bw.report(size=len(Path(file).read_text()))

    call = partial(train, read, path="run", backend="inline")
    Path("a.txt").write_text("1")
    Path("b.txt").write_text("12")
    job = call(args={"file": "a.txt"})
    call(args={"file": "a.txt"})
    assert warned() == ""
    Path("a.txt").write_text("123")
    os.utime("a.txt", (2**32, 2**32))
    call(args={"file": "a.txt"})
    assert "args['file'] names a.txt, which was written after" in warned()
    outdated = partial(pytest.warns, match="the job is outdated: it ran revision 1 ")
    for is_first_call in (True, False):
        with outdated():
            call(args={"file": "b.txt"})
        assert ("args['file'] has changed" in warned()) == is_first_call
    with outdated():
        call(args={"file": "b.txt"}, start_from=job.checkpoint)
    assert "start_from has changed" in warned()
