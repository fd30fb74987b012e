"""What stands in, in the coordinator's copy of the model, for a large tensor of another shard.

The coordinator saves and restores the user's objects by their own methods, which may be any code.
`state_dict` and `load_state_dict` as torch has them never need a stand-in's elements. Any other use
fetches the whole tensor, so it costs memory but gives the right result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from budwood.checkpoints.tensor_files import TensorSpec
from budwood.strategies.parameter_server.large_tensors import empty_tensor, row_slices

Pieces = Callable[[], Iterable[Any]]
"""Gives a tensor for each of the `row_slices`."""


class Elements:
    """The elements of a `RemoteTensor` and of its aliases.

    Attributes:
        local: The elements, if they are in this process, and so may differ from the shard's.
    """

    def __init__(self, spec: TensorSpec, fetch: Pieces) -> None:
        self.spec = spec
        self.local: Any = None
        self._fetch = fetch
        self._borrowed_version: int | None = None
        """While `local` is another's tensor: torch's count of its changes when it was taken."""

    def pieces(self) -> Iterable[Any]:
        if self.local is None:
            return self._fetch()
        if self._borrowed_version not in (None, self.local._version):
            raise RuntimeError("load_state_dict changed a tensor after it had loaded it")
        return (self.local[rows] for rows in row_slices(self.spec))

    def whole(self) -> Any:
        """Returns a tensor that the caller may change."""
        if self.local is None or self._borrowed_version is not None:
            tensor = empty_tensor(self.spec)
            for rows, piece in zip(row_slices(self.spec), self.pieces(), strict=True):
                tensor[rows] = piece
            self.local = tensor
            self._borrowed_version = None
        return self.local

    def borrow(self, tensor: Any) -> None:
        """Take on a tensor's elements without reading them, as they may be mapped from a file."""
        self.local = tensor
        self._borrowed_version = tensor._version

    def forget(self) -> None:
        """From now on, the shard's elements count."""
        self.local = None
        self._borrowed_version = None


class RemoteTensor(torch.Tensor):  # type: ignore[misc]
    """A tensor with no memory of its own. A checkpoint writes it piece by piece."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    elements: Elements

    def __new__(cls, elements: Elements) -> Any:
        dtype = getattr(torch, elements.spec.dtype)
        tensor = cls._make_wrapper_subclass(cls, elements.spec.shape, dtype=dtype, device="cpu")
        tensor.elements = elements
        return tensor

    def remote_pieces(self) -> Iterable[Any]:
        return self.elements.pieces()

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.detach.default:
            return cls(args[0].elements)
        if operation is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            target, source = args[:2]
            if isinstance(source, cls) and source.elements is target.elements:
                return target
            is_plain = type(source) is torch.Tensor and source.layout == torch.strided
            if is_plain and source.is_cpu and TensorSpec.of(source) == target.elements.spec:
                target.elements.borrow(source)
                return target
        args, kwargs = tree_map_only(cls, lambda each: each.elements.whole(), (args, kwargs or {}))
        return operation(*args, **kwargs)

    # torch does not dispatch the following, since they reach for a tensor's memory.

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, values: Any) -> None:
        self.detach().copy_(values.detach())

    def data_ptr(self) -> Any:
        return self.elements.whole().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.elements.whole().numpy(force=force)

    def tolist(self) -> Any:
        return self.elements.whole().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._as_plain_tensor().__deepcopy__(memo)

    def _as_plain_tensor(self) -> Any:
        tensor = self.elements.whole().detach()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)
