"""A reused worker keeps none of the switches of torch and of other libraries."""

import numpy as np
import pytest
import threadpoolctl
import torch

import budwood as bw
from tests.backends.isolation.test_switches import THREE, seen, worker_count
from tests.helpers import statuses


def library_settings():
    product = torch.ones(1, 1) @ torch.ones(1, 1)
    return [
        (product.dtype, product.device, torch.is_grad_enabled(), torch.is_anomaly_enabled()),
        (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32),
        (torch.backends.cuda.flash_sdp_enabled(), torch.get_num_threads()),
        (torch.tensor(1e-40) * 1).item(),
        (np.geterr(), np.get_printoptions()["precision"]),
        [pool["num_threads"] for pool in threadpoolctl.threadpool_info()],
    ]


def change_library_settings():
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_anomaly_enabled(True)
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", torch.float16)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("medium")
    torch.backends.cuda.enable_flash_sdp(False)
    torch.set_num_threads(2)
    torch.set_flush_denormal(True)
    np.seterr(all="raise")
    np.set_printoptions(precision=2)
    threadpoolctl.threadpool_limits(2)


def test_a_stopped_trial_leaves_none_of_the_switches_of_torch_and_numpy(tune, backend):
    def fn(config):
        settings = repr(library_settings())
        change_library_settings()
        bw.report(loss=config["x"], seen=settings)
        bw.stop("in the middle")

    run = tune(fn, THREE, parallel=1, backend=backend)
    assert statuses(run) == ["stopped"] * 3
    assert len(set(seen(run))) == worker_count(run) == 1
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("switch", ["inference mode", "global hook"])
def test_a_worker_is_replaced_if_a_switch_cannot_be_put_back(tune, switch):
    kept = []

    def fn(config):
        result = torch.nn.Identity()(torch.ones(1, requires_grad=True)) * 2
        if config["x"] == 1 and switch == "inference mode":
            kept.append(torch.inference_mode())
            kept[0].__enter__()
        elif config["x"] == 1:
            torch.nn.modules.module.register_module_forward_hook(lambda _, __, output: output * 0)
        return {"loss": result.item(), "seen": result.requires_grad}

    run = tune(fn, THREE, parallel=1)
    assert [trial.score for trial in run.trials] == [2, 2, 2]
    assert all(seen(run))
    assert worker_count(run) == 2


def test_libraries_that_the_first_trial_imports_are_put_back_too(tune):
    def fn(config):
        import pandas
        import sklearn
        from accelerate import Accelerator
        from matplotlib import pyplot

        accelerator = Accelerator(cpu=True, mixed_precision=config["precision"])
        settings = [sklearn.get_config()["transform_output"], pandas.options.display.max_rows]
        settings += [pyplot.get_fignums(), pyplot.rcParams["font.size"]]
        sklearn.set_config(transform_output="pandas")
        pandas.options.display.max_rows = 3
        pyplot.figure()
        pyplot.rcParams["font.size"] = 3
        return {"loss": 0, "seen": f"{accelerator.mixed_precision} {settings}"}

    run = tune(fn, {"precision": bw.grid(["no", "bf16"])}, parallel=1)
    assert seen(run) == ["no ['default', 60, [], 10.0]", "bf16 ['default', 60, [], 10.0]"]
    assert worker_count(run) == 1


def test_a_function_that_names_a_back_end_of_torch_can_be_sent(tune):
    def fn(config):
        torch.backends.cudnn.benchmark = True
        return 0

    assert statuses(tune(fn)) == ["completed"]
