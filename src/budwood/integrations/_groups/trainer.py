"""Running the training loop of Hugging Face's Trainer on one worker of a group."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from budwood.integrations._attributes import ModelState
from budwood.integrations._bridge import Save
from budwood.integrations._groups.batches import WholeBatch, giving_whole_batches
from budwood.integrations._groups.bridge import GroupBridge
from budwood.integrations._groups.step import SharedStep, whole_loss
from budwood.integrations._overrides import Overrides
from budwood.system.torch_devices import widest_float

_IS_TOO_OLD = "the Trainer trains on several workers only from transformers 5.27 on: upgrade it"
_SHARDS_THE_MODEL = (
    "on several workers, Budwood's Trainer integration keeps the whole model in each worker. "
    "Leave fsdp, deepspeed and parallelism_config out"
)
_FINDS_A_BATCH_SIZE = (
    "the workers must agree on the batch, so leave auto_find_batch_size out on several workers"
)
_NO_BACKWARD = (
    "training_step made no call of self.accelerator.backward(loss), so each worker would train on "
    "its own slice. Call that in place of loss.backward()"
)


def make_it_one_process(trainer: Any) -> None:
    """Undo the process group that `TrainingArguments` has made, as it could not change its size.

    `TrainingArguments` makes one because a worker has the variables of torchrun.
    """
    args = trainer.args
    if not hasattr(trainer, "get_resumed_dataloader"):
        raise ValueError(_IS_TOO_OLD)
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or args.parallelism_config:
        raise ValueError(_SHARDS_THE_MODEL)
    if args.auto_find_batch_size:
        raise ValueError(_FINDS_A_BATCH_SIZE)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    for state in (PartialState._shared_state, AcceleratorState._shared_state):
        state.update(
            distributed_type=DistributedType.NO,
            backend=None,
            num_processes=1,
            process_index=0,
            local_process_index=0,
        )


class TrainerGroup:
    """The Trainer takes each worker for the only process, but has only the leader write files."""

    def __init__(self, trainer: Any, bridge: GroupBridge) -> None:
        self._trainer = trainer
        self._bridge = bridge
        self._step = SharedStep(bridge.session, self._model, self._changed_by_a_step)
        self._owners: list[Any] = []
        """The objects of the user that a training step may change."""
        self._count_items = trainer._get_num_items_in_batch
        self._count_operations = trainer.floating_point_ops
        self._track_tokens = trainer._track_num_input_tokens
        self._uncounted: list[WholeBatch] = []
        """The batches of the next update, until their items have been counted."""
        self._items_in_update: float | None = None
        self._computed_loss: Any = None
        self._counts_of_slice = (0, 0)
        self._operations = 0
        self._tokens = 0
        """The floating-point operations and the input tokens of the last whole batch."""

    def install(self, overrides: Overrides) -> None:
        trainer = self._trainer
        self._let_only_the_leader_write()
        overrides.set(trainer.accelerator.dataloader_config, "dispatch_batches", False)
        overrides.wrap(trainer, "get_train_dataloader", self._make_loader)
        overrides.set(trainer, "_get_num_items_in_batch", self._note_update)
        overrides.wrap(trainer, "training_step", self._training_step)
        overrides.wrap(trainer, "compute_loss", self._keep_loss)
        overrides.wrap(trainer.accelerator, "backward", self._backward)
        overrides.set(trainer, "floating_point_ops", lambda batch: self._operations)
        overrides.set(trainer, "_track_num_input_tokens", self._add_tokens)
        overrides.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        overrides.wrap(trainer, "_finalize_training", self._finalize)
        overrides.callback(self._bridge.end_training)

    # Setting up, and writing files.

    def _let_only_the_leader_write(self) -> None:
        """This outlasts the training, as the function may go on to use the Trainer."""
        trainer = self._trainer
        trainer.save_model = partial(self._save_model, trainer.save_model)
        trainer.is_world_process_zero = lambda: self._bridge.is_leader
        trainer.is_local_process_zero = lambda: self._bridge.is_leader

    def _save_model(
        self, save: Callable[..., None], output_dir: Any = None, _internal_call: bool = False
    ) -> None:
        """The function may go on to read the files, so each worker writes them, in one move."""
        args = self._trainer.args
        if _internal_call:
            if self._bridge.is_leader or self._bridge.is_saving:
                save(output_dir, _internal_call=True)
            return
        folder = Path(output_dir or args.output_dir).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as aside:
            save(aside, _internal_call=True)
            for file in filter(Path.is_file, list(Path(aside).rglob("*"))):
                target = folder / file.relative_to(aside)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        if args.push_to_hub and self._bridge.is_leader:
            self._trainer.push_to_hub(revision=args.hub_revision)

    def _make_loader(self, make: Callable[[], Any]) -> Any:
        loader = make()
        if hasattr(loader, "base_dataloader"):  # Accelerate has wrapped torch's loader.
            loader.base_dataloader = giving_whole_batches(loader.base_dataloader)
            return loader
        return giving_whole_batches(loader)

    def begin_training(self, model_state: ModelState, save: Save) -> None:
        self._owners = model_state.owners()
        self._bridge.begin_training(model_state, save)

    def _save_checkpoint(self, save: Callable[..., None], *given: Any) -> None:
        if self._bridge.is_saving:
            save(*given)
            return
        state = self._trainer.state
        communicator = self._bridge.session.strategy.communicator

        def save_on_the_leader() -> Any:
            """If the leader is lost meanwhile, this is run again, and the next leader saves."""
            if self._bridge.is_leader:
                save(*given)
            return communicator.gather("the Trainer's save", state.best_model_checkpoint)[0]

        state.best_model_checkpoint = communicator.run(save_on_the_leader)

    def _finalize(self, finalize: Callable[..., Any], *given: Any) -> Any:
        with Overrides() as overrides:
            if not self._bridge.is_leader:
                overrides.set(self._trainer.args, "save_total_limit", None)
            return finalize(*given)

    # One batch.

    def _model(self) -> list[Any]:
        groups = self._trainer.optimizer.param_groups
        return [self._trainer.model, *(each for group in groups for each in group["params"])]

    def _changed_by_a_step(self) -> list[Any]:
        return [*self._owners, self._trainer]

    def _note_update(self, batches: list[Any], device: Any) -> Any:
        """The items are counted later, as a resumed trial fetches batches that it will drop."""
        if not batches or not isinstance(batches[0], WholeBatch):
            return self._count_items(batches, device)  # An evaluation counts its items too.
        self._uncounted = batches
        return None

    def _count_items_in_update(self, batches: list[WholeBatch]) -> float | None:
        slicer = self._step.slicer
        slicer.agree(batches)  # The count may depend on how the rows are padded.

        def count_own() -> float | None:
            slices = [slicer.load(batch) for batch in batches if slicer.samples(batch)]
            count = self._count_items(slices, self._trainer.args.device)
            return None if count is None else float(count)

        counts = slicer.gather("the start of an update", count_own)
        known = [count for count in counts if count is not None]
        return sum(known) if known else None

    def _training_step(
        self, training_step: Callable[..., Any], model: Any, batch: WholeBatch, _: None
    ) -> Any:
        if self._uncounted:
            self._items_in_update = self._count_items_in_update(self._uncounted)
            self._uncounted = []

        def train(slices: dict[WholeBatch, Any]) -> Any:
            inputs = slices[batch]
            self._counts_of_slice = (self._count_operations(inputs), self._tokens_in(inputs))
            loss = training_step(model, inputs, self._items_for_slice(batch))
            if not self._step.backward_passes:
                raise RuntimeError(_NO_BACKWARD)
            return loss

        return self._step.run([batch], train)

    def _items_for_slice(self, batch: WholeBatch) -> Any:
        """Returns the divisor for a loss that adds its items up.

        The slices' losses are averaged by their samples. With this divisor, that mean is the sum
        over all slices, divided by the items of the whole update.
        """
        if self._items_in_update is None:
            return None
        proportion = self._step.samples / batch.length or 1
        # The Trainer and the model move the divisor to the device.
        dtype = widest_float(torch, self._trainer.args.device)
        return torch.tensor(self._items_in_update * proportion, dtype=dtype)

    def _keep_loss(self, compute: Callable[..., Any], *given: Any, **named: Any) -> Any:
        loss = compute(*given, **named)
        if self._step.is_in_step and torch.is_tensor(loss):
            self._computed_loss = loss
        return loss

    def _backward(self, backward: Callable[..., None], loss: Any, **named: Any) -> None:
        run = partial(backward, loss, **named)
        if not self._step.is_in_step:
            run()
            return
        notes = self._step.backward(run, loss, self._counts_of_slice, self._computed_loss)
        self._computed_loss = None
        self._operations = sum(each.value[0] for each in notes)
        self._tokens = sum(each.value[1] for each in notes)
        if not named.get("retain_graph"):
            loss.data.fill_(whole_loss(notes))  # The Trainer logs this tensor.

    def _tokens_in(self, inputs: Any) -> int:
        state = self._trainer.state
        tokens_before = state.num_input_tokens_seen
        self._track_tokens(inputs)
        tokens: int = state.num_input_tokens_seen - tokens_before
        state.num_input_tokens_seen = tokens_before
        return tokens

    def _add_tokens(self, batch: WholeBatch) -> None:
        self._trainer.state.num_input_tokens_seen += self._tokens
