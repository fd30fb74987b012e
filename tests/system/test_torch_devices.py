"""CUDA and Apple's MPS, imitated on a build of torch that has neither.

Torch's own Python code runs, such as its queue of calls for the start of CUDA. Only the functions
of its C++ core are replaced, and generators of the CPU stand in for those of the devices.
"""

import os
import subprocess
from types import SimpleNamespace

import pytest
import torch

import budwood as bw
from budwood.system import torch_devices
from budwood.torch import replicas
from budwood.trial.found import unpickler
from budwood.trial.state import rng
from tests.helpers import PauseEveryStep, column

pytestmark = pytest.mark.skipif(
    torch.version.cuda or torch.version.hip or torch.backends.mps.is_built(),
    reason="needs a build of torch for the CPU alone",
)


@pytest.fixture
def two_gpus(monkeypatch):
    current = [0]

    def set_device(index):
        torch.cuda.init()
        current[0] = index

    core = {
        "_cuda_init": lambda: None,
        "_cuda_getDeviceCount": lambda: len(os.environ["CUDA_VISIBLE_DEVICES"][::2]),
        "_cuda_getDevice": lambda: current[0],
        "_cuda_setDevice": set_device,
    }
    for name, function in core.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    package = {
        "_cudart": object(),
        "_initialized": False,
        "_queued_calls": [],
        "_cached_device_count": None,
        "_device_count_nvml": lambda: -1,
        "_lazy_seed_tracker": type(torch.cuda._lazy_seed_tracker)(),
        "default_generators": (torch.Generator(), torch.Generator()),
    }
    for name, value in package.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")


@pytest.fixture
def mps(monkeypatch):
    """Returns the generator of MPS. A tensor that is moved there only notes that it has been."""
    generator = torch.Generator()
    monkeypatch.setattr(torch._C, "_has_mps", True)
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)

    def move(tensor, *arguments, original=torch.Tensor.to, **options):
        if arguments and str(arguments[0]).startswith("mps"):
            tensor = tensor.clone()
            tensor.noted_device = torch.device("mps", 0)
            return tensor
        return original(tensor, *arguments, **options)

    def device(tensor):
        return vars(tensor).get("noted_device", torch.device("cpu"))

    monkeypatch.setattr(torch.Tensor, "to", move)
    monkeypatch.setattr(torch.Tensor, "device", property(device))
    return generator


def test_each_rank_has_its_own_device_after_a_worker_is_replaced(tune, two_gpus):
    def fn(config):
        if config["x"] == 0 and bw.context().world_rank == 0:
            subprocess.Popen(["sleep", "60"])  # A worker that leaves a child is not reused.
        leaders = torch_devices.device_for(torch, "cuda:0")
        return {"loss": 0, "id": os.getpid(), "at": f"{torch.cuda.current_device()} {leaders}"}

    run = tune(fn, {"x": bw.grid(range(3))}, workers=2, gpus=1, cpus=0.5)
    for trial in run.trials:
        assert [trial.returned[rank]["at"] for rank in (0, 1)] == ["0 cuda:0", "1 cuda:1"]
    assert run.trials[1].returned[0]["id"] == run.trials[0].returned[1]["id"]


def test_a_trial_does_not_get_the_device_that_the_last_one_chose(tune, two_gpus):
    def fn(config):
        found = torch.cuda.current_device()
        torch.cuda.set_device(1)
        return {"loss": found, "worker": os.getpid()}

    run = tune(fn, {"x": bw.grid(range(2))}, gpus=2)
    assert [trial.score for trial in run.trials] == [0, 0]
    assert len({trial.history[0]["worker"] for trial in run.trials}) == 1


def test_a_tensor_of_an_absent_device_goes_to_one_that_is_there(two_gpus, monkeypatch):
    saved_on = ("cuda:1", "cuda:2", "mps:0", "xpu:0", "cpu")
    found = [torch_devices.device_for(torch, name) for name in saved_on]
    assert found == ["cuda:1", "cuda:0", "cpu", "cpu", "cpu"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert torch_devices.device_for(torch, "cuda:1") == "cpu"


def test_a_trial_that_would_fall_back_on_the_cpu_is_warned(tune, two_gpus, monkeypatch, capfd):
    def warnings_of_a_run(**options):
        tune(lambda config: int(torch.cuda.is_available()), {"x": bw.grid([0, 1])}, **options)
        return "".join(capfd.readouterr()).count("though the host has a GPU")

    assert warnings_of_a_run() == 1
    assert warnings_of_a_run(gpus=1) == 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert warnings_of_a_run() == 0


def draws(config, generator):
    state = {"steps": 0}
    for _ in bw.steps(3, state=state):
        bw.report(loss=torch.rand((), generator=generator()))


def assert_a_paused_trial_draws_the_same(train, generator, **options):
    options |= {"minimize": "loss", "args": {"generator": generator}, "find_state": False}
    whole = train(draws, **options)
    paused = train(draws, scheduler=PauseEveryStep(), reuse_workers=False, **options)
    other = train(draws, seed=1, **options)
    assert len(paused._record.attempts) >= 3
    assert column(paused, "loss") == column(whole, "loss") != column(other, "loss")


def test_the_stream_of_cuda_goes_on_even_if_cuda_starts_inside_the_loop(train, two_gpus):
    def generator():
        torch.cuda.init()
        return torch.cuda.default_generators[0]

    assert_a_paused_trial_draws_the_same(train, generator, gpus=1)


def test_the_stream_of_mps_is_seeded_and_goes_on(train, mps):
    assert_a_paused_trial_draws_the_same(train, lambda: mps)


def test_a_slice_of_a_batch_has_its_own_stream_on_mps(mps):
    before = mps.get_state()
    with rng.apart(0) as reseed:
        reseed(1)
        assert mps.initial_seed() == torch.initial_seed()
    assert torch.equal(mps.get_state(), before)


def test_tensors_go_back_to_mps_if_the_machine_has_it(train, mps, monkeypatch):
    def save(config):
        bw.report(loss=0, checkpoint={"weight": torch.ones(2).to("mps")})

    def load(config):
        return {"at": bw.last_checkpoint()["weight"].device.type}

    checkpoint = train(save).checkpoint
    assert checkpoint.load()["weight"].device.type == "cpu"
    assert train(load, start_from=checkpoint).history[-1]["at"] == "mps"
    assert unpickler._small_tensor(b"\1", (1,), torch.uint8, "mps:0").device.type == "mps"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert train(load, start_from=checkpoint).history[-1]["at"] == "cpu"


def test_weights_on_mps_are_compared_without_float64(monkeypatch):
    parameter = SimpleNamespace(device=torch.device("mps"))
    monkeypatch.setattr(replicas, "sample_of", lambda parameter: torch.tensor([1.0, 2.0**-30]))
    assert replicas.checksum(parameter) == "1.0"  # Only float64 could hold the exact sum.
