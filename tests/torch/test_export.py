"""A model with an `Embedding`, as a program that runs without Budwood."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import budwood as bw
from budwood.torch import Embedding, export

SERVER = """
import sys
sys.modules["budwood"] = None
import torch
programs = [torch.export.load("model.pt2").module(), torch.jit.load("traced.pt")]
for inputs, expected in torch.load("requests.pt"):
    assert all(program(*inputs).equal(expected) for program in programs)
"""
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")
needs_export = pytest.mark.skipif(torch.__version__ < "2.8", reason="exporting needs torch 2.8")


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = Embedding(3, std=1, min_count=2, max_memory="1MB")
        self.tags = Embedding(3, std=1, bag="sqrt")
        self.untrained = Embedding(3, std=1)

    def forward(self, items, others, grid, flat, offsets, weights):
        bags = self.tags(grid) + self.tags(flat, offsets, weights)
        return self.items(items) * self.items(others) + bags + self.untrained(items).detach()


def request(size, width, spread=1):
    def ids(*shape):
        return torch.randint(-4, 5, shape) * spread

    offsets = torch.arange(size) // 2 * width
    count = size * width
    return ids(size), ids(size), ids(size, width), ids(count), offsets, torch.rand(count)


def fit(config):
    model = Recommender()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in bw.steps(3, model=model):
        model(*request(6, 2)).sum().backward()
        optimizer.step()


@pytest.mark.slow
@needs_export
def test_a_checkpoint_becomes_a_program_that_predicts_the_same_without_budwood(train):
    checkpoint, model = train(fit, backend="inline").checkpoint, Recommender()
    items, _, *rest = request(3, 2)
    export(checkpoint, "model.pt2", model=model, example=(items, items, *rest))
    assert model.training and len(model.items.state_dict()["ids"]) == 0

    model.load_state_dict(checkpoint.load()["model"])
    torch.jit.trace(model.eval(), request(3, 2)).save("traced.pt")
    inputs = [request(1, 1), request(9, 4), request(2, 0), request(50, 3, spread=2**61)]
    torch.save([(each, model(*each)) for each in inputs], "requests.pt")
    subprocess.run([sys.executable, "-c", SERVER], check=True)
    *ids, _, weights = request(3, 2)
    with pytest.raises(RuntimeError, match="never go down"):
        torch.export.load("model.pt2").module()(*ids, torch.tensor([0, 2, 1]), weights)

    export(checkpoint, "model.pt")
    keys = {key for key in torch.load("model.pt") if key.startswith("items.")}
    assert keys == {"items.ids", "items.weight", "items.seed", "items.std"}


@needs_export
def test_a_program_has_the_rows_that_the_limits_of_the_given_model_would_drop(train):
    def fit_one_id_a_step(config):
        layer = Embedding(2, max_age=9)
        optimizer = torch.optim.SGD(layer.parameters(), 1)
        for step in bw.steps(3, model=layer):
            layer([step]).sum().backward()
            optimizer.step()

    checkpoint = train(fit_one_id_a_step, backend="inline").checkpoint
    saved = checkpoint.load()["model"]
    export(checkpoint, "model.pt2", model=Embedding(2, max_age=1), example=torch.arange(2))
    assert len(saved["ids"]) == 3
    assert torch.export.load("model.pt2").module()(saved["ids"]).equal(saved["weight"])


@needs_export
def test_a_new_layer_can_be_exported_and_traced_and_still_takes_strings_and_floats():
    model = nn.Sequential(Embedding(2)).eval()
    ids = torch.tensor([1, 12619])
    assert torch.export.export(model, (ids,)).module()(ids).equal(model(["1", "12619"]))
    assert torch.jit.trace(model, ids)(ids).equal(model(ids.float()))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Embedding(2).double()

    def forward(self, ids):
        return self.layer(ids) + self.layer(["unknown"])


@needs_export
def test_a_program_has_one_copy_of_the_table_as_it_was_and_checks_floats():
    model, ids = Twice().eval(), torch.tensor([1.0, 2.0])
    programs, expected = [], []
    for _ in range(2):
        programs.append(torch.export.export(model, (ids,)))
        expected.append(model(ids))
        expected[-1].sum().backward()
        torch.optim.SGD(model.parameters(), 1).step()
    for program, outputs in zip(programs, expected, strict=True):
        assert program.module()(ids).equal(outputs)
        assert [each.dim() for each in program.constants.values()].count(2) == 1
        assert "lift_fresh_copy" not in str(program.graph)
    with pytest.raises(RuntimeError, match="must be whole"):
        programs[0].module()(ids / 2)
    with pytest.raises(TypeError, match="needs integer ids"):
        torch.jit.trace(model, ids)


@pytest.mark.parametrize("trace", [torch.export.export, torch.jit.trace])
@needs_export
def test_a_layer_that_is_being_trained_is_not_frozen_into_a_program(trace):
    with pytest.raises(RuntimeError, match=r"call model.eval\(\) first"):
        trace(Embedding(2), (torch.arange(2),))


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_compiled_model_goes_on_training_the_live_table(mode):
    model = nn.Sequential(Embedding(1, optimizer="sgd", std=0), nn.Flatten(0))
    compiled = torch.compile(getattr(model, mode)(), backend="eager")
    for ids in ([1, 2], [2, 3], [2, 3]):
        compiled(torch.tensor(ids)).sum().backward()
        torch.optim.SGD(model.parameters(), 1).step()
    assert compiled(torch.tensor([2, 3])).tolist() == [-3, -2]


@needs_export
def test_mistakes_in_exporting_a_program_are_explained(train):
    class FixedSize(nn.Linear):
        def forward(self, x):
            return super().forward(x).view(len(x))

    def fn(config):
        for _ in bw.steps(1, model=nn.Linear(1, 1)):
            pass

    checkpoint, model = train(fn, backend="inline").checkpoint, FixedSize(1, 1)
    for path, options, message in [
        ("a.pt2", {}, "needs both model="),
        ("a.pt2", {"model": model}, "needs both model="),
        ("a.pt", {"model": model, "example": torch.ones(2, 1)}, "must end in that"),
        ("a.pt2", {"model": model, "example": ["u1", "u2"]}, "takes only tensors"),
        ("a.pt2", {"model": model, "example": torch.ones(1, 1)}, "at least two records"),
        ("a.pt2", {"model": model, "example": torch.ones(2, 1)}, "fixes the batch size"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            export(checkpoint, path, **options)


def test_an_old_torch_is_named_before_a_program_is_written(train, monkeypatch):
    job = train(lambda config: bw.report(checkpoint={"model": {}}), backend="inline")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1"))
    with pytest.raises(ImportError, match=r"needs torch 2\.8 or later, but 2\.7\.1 is installed"):
        export(job.checkpoint, "model.pt2", model=nn.Identity(), example=torch.ones(2))
