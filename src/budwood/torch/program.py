"""Saving a trained model as a program for `torch.export.load`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from budwood.errors import MissingExtra
from budwood.files import AnyPath
from budwood.tables.row_limits import NO_LIMITS
from budwood.tables.table import Table
from budwood.torch.embedding import Embedding


def check_program_arguments(model: Any, example: Any, path: AnyPath) -> None:
    if not isinstance(model, torch.nn.Module) or example is None:
        raise TypeError(
            "to write a program, export needs both model=, a module like the one that was "
            "trained, and example=, its input for one batch"
        )
    if torch.__version__ < "2.8":  # Until then, `torch.export` compiled the model's Python code.
        raise MissingExtra(
            f"writing a program needs torch 2.8 or later, but {torch.__version__} is installed. "
            "Upgrade torch, or leave model= out to write a state dict"
        )
    if Path(path).suffix != ".pt2":
        raise ValueError(f"a program is a .pt2 file, so the path must end in that: {str(path)!r}")
    for value in tree_leaves(example):
        if value is not None and not torch.is_tensor(value):
            raise TypeError(
                f"a program takes only tensors, but the example has a {type(value).__name__}. "
                "Give ids as an int64 tensor, also where the model was trained on strings, and "
                "bags as flat ids with offsets"
            )
        if value is not None and value.dim() > 0 and len(value) < 2:
            raise ValueError(
                f"the example has a tensor of the shape {tuple(value.shape)}, from which the "
                "program would take only that size. Give an example of at least two records"
            )


def save_program(model: Any, state_dict: Mapping[str, Any], example: Any, path: Path) -> None:
    trained = copy.deepcopy(model)
    _lift_row_limits(trained)
    trained.load_state_dict(state_dict)
    trained.eval().requires_grad_(False)
    arguments = example if type(example) is tuple else (example,)
    # torch would take a tensor that is given twice for one input, and would save all of the data
    # set of which a tensor is a slice.
    arguments = tree_map(lambda value: value if value is None else value.clone(), arguments)
    shapes = torch.export.ShapesCollection()
    for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
        # Each size is free, unless the model's code fixes it.
        shapes[tensor] = [torch.export.Dim.AUTO] * tensor.dim()
    program = torch.export.export(trained, arguments, dynamic_shapes=shapes)
    _require_a_free_batch_size(program)
    with open(path, "wb") as file:
        torch.export.save(program, file)


def _lift_row_limits(model: Any) -> None:
    """A program has all the checkpoint's rows, even if `model` was built with lower limits."""
    for layer in model.modules():
        if isinstance(layer, Embedding):
            layer.table = Table(replace(layer.table.spec, limits=NO_LIMITS))


def _require_a_free_batch_size(program: Any) -> None:
    names = program.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in program.graph.nodes if node.name in names]
    sizes = [str(each.shape[0]) for each in inputs if torch.is_tensor(each) and each.dim() > 0]
    if sizes and all(map(str.isdigit, sizes)):  # A free size is a symbol.
        raise ValueError(
            f"the model's code fixes the batch size at the example's {sizes[0]}. Look for len(x), "
            "int(...) or a loop over a tensor in its forward, and use x.shape[0] instead"
        )
