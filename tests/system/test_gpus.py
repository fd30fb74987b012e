"""NVIDIA's and AMD's GPUs, imitated by their tools, files and variables."""

import os
import sys

import pytest

import budwood as bw
from budwood.api import placement
from budwood.system import gpus
from budwood.trial import calls
from tests.helpers import note, notes, wait_for
from tests.system import hardware


@pytest.mark.parametrize(
    ("listing", "amd_count", "variables", "expected"),
    [
        ("", 0, {}, ""),
        (hardware.TWO_WHOLE, 0, {}, "0 1"),
        (hardware.TWO_WHOLE, 0, {"CUDA": "1,-1,0"}, "1"),
        (hardware.TWO_WHOLE, 1, {}, "0 1"),
        (hardware.TWO_WHOLE, 1, {"HIP": "0"}, "0"),
        (hardware.TWO_WHOLE, 0, {"CUDA": "1", "ROCR": "1"}, "1"),
        (hardware.TWO_WHOLE, 0, {"CUDA": "1", "HIP": "0"}, "1"),
        (hardware.TWO_SLICES, 0, {}, "MIG-x MIG-y"),
        (f"{hardware.TWO_SLICES}\nGPU 1: NVIDIA L4 (UUID: GPU-b)", 0, {}, "MIG-x MIG-y GPU-b"),
        ("", 4, {}, "0 1 2 3"),
        ("", 4, {"ROCR": "2,3"}, "0 1"),
        ("", 4, {"ROCR": "2,3", "CUDA": "2,3"}, "0 1"),
        ("", 4, {"ROCR": "2,3", "HIP": "1,2"}, "1"),
        ("", 4, {"HIP": "3", "CUDA": "0,1"}, "3"),
        ("", 4, {"CUDA": "2"}, "2"),
        ("", 4, {"CUDA": ""}, ""),
        ("", 4, {"ROCR": ""}, ""),
    ],
)
def test_gpus_are_found_as_their_runtime_finds_them(
    monkeypatch, listing, amd_count, variables, expected
):
    monkeypatch.setenv("PATH", hardware.nvidia(listing))
    hardware.amd(monkeypatch, amd_count)
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    assert gpus.visible() == expected.split()


@pytest.mark.parametrize(("amount", "expected"), [(1, ["0 2,3", "1 2,3"]), (0, ["-1 2,3"] * 2)])
def test_a_trial_sees_only_its_own_gpu_of_amd(tune, monkeypatch, amount, expected):
    def fn(config):
        note("seen", f"{os.environ['HIP_VISIBLE_DEVICES']} {os.environ['ROCR_VISIBLE_DEVICES']}")
        return wait_for(lambda: len(notes("seen")) == 2) * 0

    monkeypatch.setenv("PATH", hardware.nvidia(""))
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1")
    tune(fn, {"x": bw.grid([0, 1])}, gpus=amount, cpus=0.5)
    assert sorted(notes("seen")) == expected


def test_each_rank_sees_only_its_own_mig_slice_and_keeps_off_nccl(train, monkeypatch):
    def fn(config):
        transport = calls.current().parts.job.strategy.transport
        return {"seen": f"{gpus.shown()} {os.environ['LOCAL_RANK']} {transport}"}

    monkeypatch.setenv("PATH", hardware.nvidia(hardware.TWO_SLICES))
    job = train(fn, workers=2, gpus=1, cpus=0.5)
    assert job.returned == {0: {"seen": "['MIG-x'] 0 shared"}, 1: {"seen": "['MIG-y'] 0 shared"}}


def test_what_mig_slices_cannot_do_is_refused(train, monkeypatch):
    monkeypatch.setenv("PATH", hardware.nvidia(hardware.TWO_SLICES))
    with pytest.raises(ValueError, match="gpus=2 cannot fit: a process can use only one MIG slice"):
        train(print, gpus=2)
    with pytest.raises(bw.RunFailed, match="a process can use only one MIG slice"):
        train(print, gpus=lambda config: 2)
    with pytest.raises(ValueError, match="cannot join MIG slices"):
        train(print, workers=2, gpus=1, strategy=bw.AllReduce(transport="nccl"))


def test_a_request_for_apples_gpu_is_told_that_it_is_needless(train, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(placement, "is_on_apple_silicon", lambda: True)
    with pytest.raises(ValueError, match="Leave gpus out: every trial can use Apple's GPU"):
        train(print, gpus=1)


def test_a_trial_that_fails_for_lack_of_a_gpu_is_told_the_cure(tune, monkeypatch):
    def fn(config):
        if config["case"] == "in the log":  # This is how a program fails.
            print("RuntimeError: No HIP GPUs are available")
            sys.exit(1)
        if config["case"] == "other":
            raise RuntimeError("CUDA is not to blame")
        if config["case"] != "fine":
            raise RuntimeError("No CUDA GPUs are available")
        return 0

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    space = {"case": bw.grid(["fine", "raised", "in the log", "other", "has a GPU"])}
    run = tune(fn, space, parallel=1, gpus=lambda config: int(config["case"] == "has a GPU"))
    is_told = ["sees no GPU: pass gpus=1" in trial.reason for trial in run.trials[1:]]
    assert is_told == [True, True, False, False]
