"""Dataclasses, namespaces, named tuples and mappings as spaces."""

import copy
import pickle
from argparse import Namespace
from collections import OrderedDict, UserDict, defaultdict
from dataclasses import InitVar, dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import pytest

import budwood as bw
from budwood.space.fields import assembled
from budwood.space.tree import Space

QUICKLY = {"minimize": "loss", "backend": "inline", "quiet": True, "seed": 0}
RATES = bw.grid([0.2, 0.1])


@dataclass(frozen=True, slots=True)
class Optimizer:
    lr: float
    name: str = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "name", f"sgd-{self.lr}")


@dataclass
class Data:
    folder: str = "data"


@dataclass
class Config:
    optimizer: Optimizer
    data: Data = field(default_factory=Data)


class Pair(NamedTuple):
    lr: float
    decay: float = 0.5


def loss_of(config):
    assert config == Config(Optimizer(config.optimizer.lr))
    return config.optimizer.lr


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("kind", [Optimizer, Pair, Namespace, SimpleNamespace, OrderedDict])
def test_each_trial_gets_the_same_type_with_drawn_values(kind, is_whole, tmp_path):
    def written(lr):
        return kind(lr=lr) if is_whole else {"parts": [kind(lr=lr)]}

    given = []
    run = bw.tune(lambda c: given.append(c) or 0, written(RATES), path=tmp_path, **QUICKLY)
    assert given == [written(0.2), written(0.1)]
    assert type(given[0] if is_whole else given[0]["parts"][0]) is kind
    assert assembled(run.trials[1].config) == written(0.1)


def test_other_mappings_keep_their_class_and_their_default():
    space = Space({"user": UserDict(lr=RATES), "counts": defaultdict(list, lr=RATES)})
    config = assembled(space.nth(0))
    assert (type(config["user"]), config["counts"]["absent"]) == (UserDict, [])
    assert type(Space(UserDict(lr=RATES)).nth(0)) is dict


def test_workers_results_first_and_a_later_job_all_understand_nested_dataclasses(tmp_path):
    space = Config(Optimizer(bw.grid([0.4, 0.3, 0.2, 0.1])))
    how = {"first": [Config(Optimizer(0.1)), {"optimizer": {"lr": 0.2}}], "path": tmp_path / "run"}
    bw.tune(loss_of, space, trials=3, parallel=1, **how, **QUICKLY | {"backend": "local"})
    run = bw.tune(loss_of, space, **how, **QUICKLY)
    assert [trial.score for trial in run.trials] == [0.1, 0.2, 0.4, 0.3]
    assert (run.best.config.optimizer.name, run.best.config.data) == ("sgd-0.1", Data())
    assert bw.train(loss_of, run.best.config, path=tmp_path / "job", **QUICKLY).best.score == 0.1

    loaded = bw.load(tmp_path / "run")
    assert list(loaded.to_pandas()["config.optimizer.lr"]) == [0.1, 0.2, 0.4, 0.3]
    config = loaded.best.config | {"data": Data()}  # A loaded run has only the names of constants.
    assert bw.train(loss_of, config, path=tmp_path / "later", **QUICKLY).best.score == 0.1


def test_the_values_in_the_results_act_like_the_structure():
    config = Space(Pair(RATES)).nth(0)
    for each in (config, copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        lr, decay = each
        assert (lr, decay) == (each[0], each.decay) == (0.2, 0.5)
        assert dict(each) == vars(each) == {"lr": 0.2, "decay": 0.5}


def test_an_edit_of_the_class_repeats_no_trial(tmp_path):
    for factor in (1, 2):
        kind = dataclass(type("Edited", (), {"__annotations__": {"lr": float}, "factor": factor}))
        run = bw.tune(lambda c: c.lr, kind(RATES), path=tmp_path, **QUICKLY)
    assert len(run.trials) == 2


def test_a_choice_between_classes_with_the_same_fields_tries_each(tmp_path):
    given = []
    space = {"part": bw.grid([Namespace(lr=RATES), SimpleNamespace(lr=RATES), Data()])}
    bw.tune(lambda c: given.append(type(c["part"])) or 0, space, path=tmp_path, **QUICKLY)
    assert given == [Namespace, Namespace, SimpleNamespace, SimpleNamespace, Data]


def test_post_init_computes_from_the_drawn_values():
    @dataclass
    class Batches:
        size: int
        test_size: int = None
        label: str = None
        note: str = field(init=False, default="")
        extra: int = field(init=False, default=0)

        def __post_init__(self):
            if self.test_size is None:
                self.test_size = self.size
            self.label = self.label or f"size {self.size}"
            self.alias = self.size

    written = Batches(bw.grid([8, 16]))
    written.note = "set later"
    written.extra = bw.grid([1])
    space = Space(written)
    assert space.size == 2
    assert vars(assembled(space.nth(1))) == vars(Batches(16)) | {"note": "set later", "extra": 1}


def test_what_cannot_be_made_again_is_refused():
    @dataclass
    class Doubling:
        lr: float
        batch: int = 8

        def __post_init__(self):
            self.batch *= 2

    @dataclass
    class Forgetful:
        lr: float
        scale: InitVar[int] = 1

    with pytest.raises(TypeError, match="changes batch each time"):
        Space(Doubling(RATES))
    with pytest.raises(TypeError, match="differ in 'scale'"):
        Space(Forgetful(RATES, 2))


def test_a_distribution_that_omegaconf_has_swallowed_is_refused():
    omegaconf = pytest.importorskip("omegaconf")
    with pytest.raises(TypeError, match=r"call OmegaConf\.create"):
        Space(omegaconf.OmegaConf.create({"optimizer": {"lr": bw.uniform(0, 1)}}))


def test_a_structure_with_no_distribution_is_recorded_as_a_constant():
    space = Space({"data": Data()})
    assert space.codec.encode(space.nth(0)) == {"data": {"$": "object", "name": repr(Data())}}


def test_suggested_values_join_a_dict_that_holds_a_structure(tmp_path):
    def train(config):
        bw.suggest("depth", bw.integer(1, 2))
        return config["depth"] + config["optimizer"].lr

    run = bw.tune(train, {"optimizer": Optimizer(RATES)}, path=tmp_path, **QUICKLY)
    assert sorted(trial.score for trial in run.trials) == [1.1, 1.2, 2.1, 2.2]


def test_a_population_mutates_dataclasses_and_its_schedule_is_replayed(tmp_path):
    def train(config):
        state = {"loss": 10.0}
        for _ in bw.steps(4, state=state):
            state["loss"] -= loss_of(config)
            bw.report(loss=state["loss"])

    scheduler = bw.PBT(population=4, interval=1, synchronous=True)
    space = Config(Optimizer(bw.uniform(0, 1)))
    run = bw.tune(train, space, scheduler=scheduler, path=tmp_path / "run", **QUICKLY)
    copy = [trial for trial in run.trials if trial.parent is not None and trial.step == 4][-1]
    assert all(trial.status != "failed" for trial in run.trials)
    replay = bw.train(train, schedule=copy.schedule, path=tmp_path / "job", **QUICKLY)
    assert replay.best.score == copy.score


def test_a_dataclass_in_place_of_its_instance_is_pointed_out():
    @dataclass
    class Defaults:
        lr: float = 0.1

    with pytest.raises(TypeError, match=r"give an instance of it, as in Defaults\(...\)"):
        bw.tune(print, Defaults, minimize="loss")
