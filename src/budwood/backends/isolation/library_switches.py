"""The switches of libraries. Each function takes a module, and returns that module's.

Private names are looked up only when a switch is read. A switch that the installed version of its
library lacks then fails to be read, and is left out.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from budwood.backends.isolation.switch import Switch, attribute_switch, refill
from budwood.system.torch_devices import chosen_gpu

_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_FLOAT32_USERS = (
    ("generic", "all"),
    ("cuda", "all"),
    ("cuda", "conv"),
    ("cuda", "rnn"),
    ("cuda", "matmul"),
    ("mkldnn", "all"),
    ("mkldnn", "conv"),
    ("mkldnn", "rnn"),
    ("mkldnn", "matmul"),
)
"""The backends and operations of torch that have a precision for float32 of their own."""
_GLOBAL_HOOKS = (
    ("torch.nn.modules.module", "_global_forward_pre_hooks"),
    ("torch.nn.modules.module", "_global_forward_hooks"),
    ("torch.nn.modules.module", "_global_backward_pre_hooks"),
    ("torch.nn.modules.module", "_global_backward_hooks"),
    ("torch.optim.optimizer", "_global_optimizer_pre_hooks"),
    ("torch.optim.optimizer", "_global_optimizer_post_hooks"),
)
_MODULES_WITH_LASTING_HOOKS = ("budwood.torch.embedding", "budwood.torch.accumulation")
"""Each installs one global hook for good, which does nothing to a later trial's models."""
_ACCELERATE_STATES = ("PartialState", "AcceleratorState", "GradientState")


def of_numpy(numpy: Any) -> list[Switch]:
    return [
        Switch("numpy.seterr", numpy.geterr, lambda old: numpy.seterr(**old), _NUMPY_ERRORS),
        Switch(
            "numpy.set_printoptions",
            numpy.get_printoptions,
            lambda old: numpy.set_printoptions(**old),
        ),
    ]


def of_torch(torch: Any) -> list[Switch]:
    return [*_torch_modes(torch), *_torch_arithmetic(torch), *_torch_without_undoing(torch)]


def _torch_modes(torch: Any) -> Iterator[Switch]:
    def default_device() -> Any:
        context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        return None if context is None else context.device

    def set_default_device(device: Any) -> None:
        torch.set_default_device(device)
        if device is None:  # Torch 2.6 leaves a None there, on which its own getter fails.
            vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)

    yield Switch("torch's gradient mode", torch.is_grad_enabled, torch.set_grad_enabled, True)
    yield Switch(
        "torch's default dtype", torch.get_default_dtype, torch.set_default_dtype, torch.float32
    )
    yield Switch("torch's default device", default_device, set_default_device, None)
    yield Switch(
        "torch's detection of anomalies", torch.is_anomaly_enabled, torch.set_anomaly_enabled, False
    )
    yield Switch("torch's current GPU", partial(chosen_gpu, torch), torch.cuda.set_device)
    for device in ("cpu", "cuda", "mps"):
        yield Switch(
            f"torch's autocast on {device}",
            partial(torch.is_autocast_enabled, device),
            partial(torch.set_autocast_enabled, device),
        )
        yield Switch(
            f"the dtype of torch's autocast on {device}",
            partial(torch.get_autocast_dtype, device),
            partial(torch.set_autocast_dtype, device),
        )


def _torch_arithmetic(torch: Any) -> Iterator[Switch]:
    def determinism() -> tuple[bool, bool]:
        only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        return torch.are_deterministic_algorithms_enabled(), only_warns

    def set_precisions(precisions: tuple[str, ...]) -> None:
        for user, precision in zip(_FLOAT32_USERS, precisions, strict=True):
            torch._C._set_fp32_precision_setter(*user, precision)

    cuda = torch.backends.cuda
    cudnn = torch.backends.cudnn
    yield Switch(
        "torch's deterministic algorithms",
        determinism,
        lambda old: torch.use_deterministic_algorithms(old[0], warn_only=old[1]),
        (False, False),
    )
    # Torch cannot tell whether it flushes, but the processor then flushes Python's floats too.
    yield Switch(
        "torch.set_flush_denormal",
        lambda: sys.float_info.min / 2 == 0,
        torch.set_flush_denormal,
        False,
    )
    yield Switch(
        "torch's precision of float32 products",
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
        "highest",
    )
    yield attribute_switch("cudnn.allow_tf32", cudnn, "allow_tf32", True)
    # The two switches above also set these newer ones, so these are put back last.
    yield Switch(
        "torch's fp32_precision",
        lambda: tuple(torch._C._get_fp32_precision_getter(*user) for user in _FLOAT32_USERS),
        set_precisions,
    )
    yield attribute_switch("cudnn.enabled", cudnn, "enabled", True)
    yield attribute_switch("cudnn.benchmark", cudnn, "benchmark", False)
    yield attribute_switch("cudnn.deterministic", cudnn, "deterministic", False)
    yield attribute_switch("mkldnn.enabled", torch.backends.mkldnn, "enabled", True)
    for kernel in _ATTENTION_KERNELS:
        if hasattr(cuda, f"enable_{kernel}_sdp"):
            read = getattr(cuda, f"{kernel}_sdp_enabled")
            yield Switch(f"torch's {kernel} attention", read, getattr(cuda, f"enable_{kernel}_sdp"))


def _torch_without_undoing(torch: Any) -> Iterator[Switch]:
    def hook_counts() -> tuple[int, ...]:
        registries = [getattr(sys.modules[module], name) for module, name in _GLOBAL_HOOKS]
        return tuple(sum(map(_is_users_hook, hooks.values())) for hooks in registries)

    yield Switch("torch's inference mode", torch.is_inference_mode_enabled)
    yield Switch("torch's function modes", lambda: torch._C._len_torch_function_stack())
    yield Switch("torch's dispatch modes", lambda: torch._C._len_torch_dispatch_stack())
    yield Switch("torch's default tensor type", lambda: torch._C._get_default_device())
    yield Switch("torch's inter-op threads", torch.get_num_interop_threads)
    yield Switch("torch's global hooks", hook_counts)


def _is_users_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) not in _MODULES_WITH_LASTING_HOOKS


def of_sklearn(sklearn: Any) -> list[Switch]:
    defaults = dict(sklearn._config._global_config)  # Each thread changes a copy of these.
    name = "scikit-learn's configuration"
    return [Switch(name, sklearn.get_config, lambda old: sklearn.set_config(**old), defaults)]


def of_pandas(pandas: Any) -> list[Switch]:
    def read() -> Any:
        return sys.modules["pandas._config.config"]._global_config

    def write(wanted: dict[str, Any], present: dict[str, Any], prefix: str = "") -> None:
        for name, value in wanted.items():
            if isinstance(value, dict):
                write(value, present[name], f"{prefix}{name}.")
            elif value != present[name]:
                pandas.set_option(prefix + name, value)

    return [Switch("the options of pandas", read, lambda wanted: write(wanted, read()))]


def of_accelerate(state: Any) -> list[Switch]:
    def shared_state(name: str) -> Switch:
        cls = getattr(state, name)
        return Switch(
            f"Accelerate's {name}",
            lambda: cls._shared_state,
            lambda old: refill(cls._shared_state, old),
        )

    return [shared_state(name) for name in _ACCELERATE_STATES]


def of_pyplot(pyplot: Any) -> list[Switch]:
    def close_others(numbers: list[int]) -> None:
        for number in set(pyplot.get_fignums()).difference(numbers):
            pyplot.close(number)

    def style() -> dict[str, Any]:
        """The backend is left out, as pyplot chooses it only once, for the first figure."""
        return {name: value for name, value in dict.items(pyplot.rcParams) if name != "backend"}

    return [
        Switch("pyplot's open figures", pyplot.get_fignums, close_others),
        Switch("pyplot's style", style, partial(dict.update, pyplot.rcParams)),
    ]
