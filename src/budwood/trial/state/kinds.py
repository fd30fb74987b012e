"""The kinds of object that can be restored in place, and how each kind is saved and restored.

To support another kind of object, define its `Kind` here and recognise it in `kind_of`.
"""

from __future__ import annotations

import random
import sys
import types
from collections import deque
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from budwood.trial.state import walk

_NEVER_RESTORED_IN_PLACE = (
    type,
    types.FunctionType,
    types.MethodType,
    types.ModuleType,
    str,
    int,
    float,
    tuple,
    Path,
)
_PICKLING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")


def is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Like `isinstance`, for a class of a library that must not be imported only for this test."""
    cls = getattr(sys.modules.get(module_name), class_name, None)
    return cls is not None and isinstance(value, cls)


def is_torch_module(value: Any) -> bool:
    return is_instance(value, "torch.nn", "Module")


def is_lazy(value: Any) -> bool:
    """Returns whether the value is a tensor of a lazy module that has no shape yet."""
    return is_instance(value, "torch.nn.parameter", "UninitializedTensorMixin")


def is_plain_object(value: Any) -> bool:
    """Returns whether pickling the object saves exactly its attributes."""
    cls = type(value)
    if cls is types.SimpleNamespace:
        return True
    return not overrides(cls, *_PICKLING_METHODS)


def overrides(cls: type, *methods: str) -> bool:
    """Returns whether the class has its own version of any of these methods of `object`."""
    return any(getattr(cls, name) is not getattr(object, name) for name in methods)


def _no_parts(value: Any) -> walk.Parts:
    return ()


@dataclass(frozen=True, eq=False, repr=False)
class Kind:
    """The way in which the objects of one kind are saved and restored."""

    get_state: Callable[[Any], Any]
    """Takes an object, and returns what a checkpoint stores for it."""
    set_state: Callable[[Any, Any], object]
    """Takes an object and a saved state, and changes the object in place."""
    parts: Callable[[Any], walk.Parts] = _no_parts
    """Takes an object, and returns the parts that may be restored in place on their own."""


def _itself(value: Any) -> Any:
    return value


def _fill_array(array: Any, saved: Any) -> None:
    is_tensor = hasattr(array, "detach")
    if not (is_tensor and array.is_nested) and array.shape != saved.shape:
        raise ValueError(f"its shape is {tuple(array.shape)}, but was {tuple(saved.shape)}")
    if is_tensor:
        _fill_tensor(array, saved.detach())
    else:
        array[...] = saved


def _fill_tensor(tensor: Any, saved: Any) -> None:
    import torch

    if tensor.is_meta:
        return
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.layout in (torch.strided, torch.jagged) and not tensor.is_quantized:
            _fill_dense_tensor(tensor.detach(), saved)
        elif tensor.layout == torch.sparse_coo or tensor.is_quantized:
            tensor.data = saved.to(tensor.device)
        else:
            tensor.resize_as_sparse_(saved).copy_(saved)


def _fill_dense_tensor(tensor: Any, saved: Any) -> None:
    # An expanded tensor has one element for a whole dimension, and torch refuses to fill it twice.
    strides = () if tensor.is_nested else tensor.stride()
    for dimension, stride in enumerate(strides):
        if stride == 0 and tensor.shape[dimension] > 1:
            tensor = tensor.narrow(dimension, 0, 1)
            saved = saved.narrow(dimension, 0, 1)
    tensor.copy_(saved)


def _copy_attributes(value: Any, saved: Any) -> None:
    if hasattr(value, "__setstate__"):
        value.__setstate__(saved.__getstate__())
    else:
        vars(value).clear()
        vars(value).update(vars(saved))


def _attributes_if_plain(value: Any) -> walk.Parts:
    return walk.attributes(value) if is_plain_object(value) else ()


def _clear_and_update(container: Any, saved: Any) -> None:
    container.clear()
    container.update(saved)


def _clear_and_extend(container: Any, saved: Any) -> None:
    container.clear()
    container.extend(saved)


def _set_bit_generator_state(generator: Any, saved: Any) -> None:
    generator.bit_generator.state = saved


def _is_accelerates_plain_loader(value: Any) -> bool:
    """Such a loader has a `state_dict` method, which raises."""
    is_prepared = is_instance(value, "accelerate.data_loader", "DataLoaderAdapter")
    return is_prepared and not hasattr(value.base_dataloader, "state_dict")


def _get_loader_state(loader: Any) -> dict[str, Any]:
    generator = getattr(loader, "synchronized_generator", None)
    return {"epoch": loader.iteration, "rng": None if generator is None else generator.get_state()}


def _set_loader_state(loader: Any, saved: dict[str, Any]) -> None:
    loader.iteration = saved["epoch"]
    generator = getattr(loader, "synchronized_generator", None)
    if generator is not None and saved["rng"] is not None:
        generator.set_state(saved["rng"])


STATE_DICT = Kind(
    get_state=lambda value: value.state_dict(),
    set_state=lambda value, saved: value.load_state_dict(saved),
)
ARRAY = Kind(get_state=_itself, set_state=_fill_array)
MAPPING = Kind(get_state=dict, set_state=_clear_and_update, parts=walk.items)
LIST = Kind(get_state=list, set_state=_clear_and_extend, parts=walk.items)
SET = Kind(get_state=set, set_state=_clear_and_update)
PYTHON_RNG = Kind(
    get_state=lambda generator: generator.getstate(),
    set_state=lambda generator, saved: generator.setstate(saved),
)
NUMPY_GENERATOR = Kind(
    get_state=lambda generator: generator.bit_generator.state,
    set_state=_set_bit_generator_state,
)
RNG_WITH_GET_STATE = Kind(
    get_state=lambda generator: generator.get_state(),
    set_state=lambda generator, saved: generator.set_state(saved),
)
ACCELERATE_LOADER = Kind(get_state=_get_loader_state, set_state=_set_loader_state)
PICKLED_OBJECT = Kind(get_state=_itself, set_state=_copy_attributes, parts=_attributes_if_plain)
"""Any other object with attributes. The object is pickled whole, with everything that it holds."""
LEFT_OUT = Kind(get_state=lambda value: None, set_state=lambda value, saved: None)
"""An object whose state is kept elsewhere. `kind_of` never returns this kind."""


def kind_of(value: Any) -> Kind | None:
    """Returns the way to restore the value in place, or None if the value can only be replaced."""
    if isinstance(value, _NEVER_RESTORED_IN_PLACE):
        return None
    if _is_accelerates_plain_loader(value):
        return ACCELERATE_LOADER
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return STATE_DICT
    if is_instance(value, "numpy", "ndarray"):
        return ARRAY if value.flags.writeable else None
    if is_instance(value, "torch", "Tensor"):
        return ARRAY
    if isinstance(value, random.Random):
        return PYTHON_RNG
    if is_instance(value, "numpy.random", "Generator"):
        return NUMPY_GENERATOR
    if is_instance(value, "numpy.random", "RandomState"):
        return RNG_WITH_GET_STATE
    if is_instance(value, "torch", "Generator"):
        return RNG_WITH_GET_STATE
    if isinstance(value, MutableMapping):
        return MAPPING
    if isinstance(value, list | deque):
        return LIST
    if isinstance(value, set):
        return SET
    if hasattr(value, "__dict__"):
        return PICKLED_OBJECT
    return None
