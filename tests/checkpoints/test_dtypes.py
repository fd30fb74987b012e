"""What is written can be read back, whatever its type and wherever it is held."""

import types
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch

import budwood as bw
from tests.helpers import PauseEveryStep, column

_DTYPES = sorted({value for value in vars(torch).values() if type(value) is torch.dtype}, key=str)
QUANTIZED = [dtype for dtype in _DTYPES if str(dtype).startswith("torch.q")]
DENSE = [dtype for dtype in _DTYPES if dtype not in QUANTIZED]


def of_type(dtype, count):
    values = torch.arange(count * dtype.itemsize) % (2 if dtype is torch.bool else 60)
    return values.to(torch.uint8).view(dtype)


def facts(tensor):
    return tensor.dtype, tensor.shape, tensor.view(torch.uint8).numpy().tobytes()


def round_trip(train, values):
    """The values as they come back by themselves, and from inside a pickled object."""
    offer = {"bare": values, "held": types.SimpleNamespace(values=values)}
    loaded = train(lambda config: bw.report(checkpoint=offer), backend="inline").checkpoint.load()
    return loaded["bare"], loaded["held"].values


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("count", [6, 300_000])
def test_every_torch_dtype_comes_back(train, count):
    tensors = [of_type(dtype, count) for dtype in DENSE]
    for loaded in round_trip(train, tensors):
        assert list(map(facts, loaded)) == list(map(facts, tensors))


def test_tensors_that_are_not_dense_come_back(train):
    dense = torch.eye(4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantized = [torch.quantize_per_tensor(dense, 0.5, 0, dtype) for dtype in QUANTIZED]
        others = [dense.to_sparse(), dense.to_sparse_csr(), torch.empty(2, device="meta")]
        others += [(dense * 1j).conj(), torch.empty(0, 3), dense[1, 1], dense[:1, 2]]
        for loaded in round_trip(train, [*quantized, *others]):
            assert repr(loaded) == repr([*quantized, *others])


@pytest.mark.parametrize("count", [6, 300_000])
def test_every_numpy_dtype_comes_back(train, count):
    codes = [*np.typecodes["AllInteger"], *np.typecodes["AllFloat"], "?", "O", "U5", "S5", ">i4"]
    codes += ["M8[s]", "m8[ns]", "V8", [("a", "u2"), ("b", "f8")]]
    arrays = [(np.arange(count) % 99).astype(code).reshape(2, -1) for code in codes]
    arrays += [array.T for array in arrays] + [array[:, ::2] for array in arrays]
    for loaded in round_trip(train, arrays):
        for ours, theirs in zip(loaded, arrays, strict=True):
            assert ours.dtype == theirs.dtype or theirs.dtype.byteorder == ">"
            assert np.array_equal(ours, theirs)
            assert ours.flags.writeable


def test_tensors_in_an_object_still_share_their_memory(train):
    base = torch.arange(6.0)
    whole, part = round_trip(train, [base, base[2:4]])[1]
    whole += 10
    assert part.tolist() == [12, 13]


def test_the_safetensors_library_opens_the_files(train):
    values = {name: of_type(getattr(torch, name), 3) for name in ("uint16", "float8_e5m2", "int64")}
    checkpoint = train(lambda config: bw.report(checkpoint=values), backend="inline").checkpoint
    loaded = safetensors.torch.load_file(checkpoint.path / "tensors.safetensors")
    assert [facts(loaded[name]) for name in values] == list(map(facts, values.values()))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e8m0fnu", "uint64"])
def test_a_trial_goes_on_from_a_buffer_of_a_newer_dtype(tune, name):
    dtype = getattr(torch, name, None) or pytest.skip(f"this torch has no {name}")

    def fn(config):
        model = torch.nn.Module()
        model.register_buffer("counter", torch.zeros(8, dtype=torch.uint8).view(dtype))
        for _ in bw.steps(3, model=model):
            model.counter.view(torch.uint8).add_(1)
            bw.report(loss=model.counter.view(torch.uint8)[0])

    assert column(tune(fn, scheduler=PauseEveryStep(), backend="inline").best, "loss") == [1, 2, 3]


def test_saved_and_restored_tensors_can_still_be_resized_and_stay_apart(tune):
    def fn(config):
        bare = torch.zeros(1)
        held = types.SimpleNamespace(pair=None)
        for step in bw.steps(3, held=held, state={"bare": bare}):
            if step == 0:
                held.pair = torch.empty(0), torch.empty(0)
                bw.report(loss=0)
                continue
            for value, tensor in enumerate(held.pair):
                tensor.resize_(100 * step).fill_(value)
            bare.untyped_storage().resize_(100 * step)
            bw.report(loss=held.pair[1].sum() - held.pair[0].sum())

    best = tune(fn, scheduler=PauseEveryStep(), backend="inline").best
    assert column(best, "loss") == [0, 100, 200]
