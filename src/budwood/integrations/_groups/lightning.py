"""Running Lightning's training loop on one worker of a group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from lightning_utilities.core.rank_zero import rank_zero_only

from budwood.integrations._attributes import ModelState
from budwood.integrations._bridge import Save
from budwood.integrations._groups.batches import WholeBatch, giving_whole_batches
from budwood.integrations._groups.bridge import GroupBridge
from budwood.integrations._groups.lightning_logs import BatchLogs
from budwood.integrations._groups.step import SharedStep, whole_loss
from budwood.integrations._overrides import Overrides

_TAKES_AN_ITERATOR = (
    "on several workers, Budwood gives each worker a slice of each batch. For that, training_step "
    "must take a batch, and not dataloader_iter"
)
_VALIDATES_BY_THE_CLOCK = (
    "the workers must validate after the same batch, so val_check_interval cannot be a time. "
    "Give it as a number of batches"
)
_NO_MANUAL_BACKWARD = (
    "training_step has stepped an optimizer with no call of self.manual_backward(loss), so each "
    "worker would train on its own slice. Call that in place of loss.backward()"
)
_HAS_A_STRATEGY = (
    "Budwood shares each batch among its workers by itself, so Lightning must use one device. "
    "Leave strategy= out of its Trainer, and give devices=1"
)


class _OneBatch(Iterator[Any]):
    """Takes the place of Lightning's fetcher for a batch that has been fetched already."""

    def __init__(self, fetched: tuple[Any, ...], is_last: bool) -> None:
        self._fetched = fetched
        self.done = is_last

    def __next__(self) -> tuple[Any, ...]:
        return self._fetched


class LightningGroup:
    """Lightning takes each worker for the only process, but has only the leader write files."""

    def __init__(self, trainer: Any, module: Any, bridge: GroupBridge) -> None:
        self._trainer = trainer
        self._module = module
        self._bridge = bridge
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._step = SharedStep(bridge.session, self._model, self._changed_by_a_step)
        self._logs = BatchLogs(module, self._step.warn_once)
        self._owners: list[Any] = []
        """The objects of the user that a training step may change."""
        self._prepared_datamodules: list[Any] = []
        self._returned_loss: Any = None
        """With automatic optimization: the loss as `training_step` has returned it."""
        self._result: Any = None
        """With automatic optimization: Lightning's own copy of that loss."""
        self._overrides = Overrides()
        """The overrides that begin only with the training."""

    def install(self, overrides: Overrides) -> None:
        trainer = self._trainer
        loop = self._epoch_loop
        if hasattr(trainer.strategy, "parallel_devices"):
            raise ValueError(_HAS_A_STRATEGY)
        if getattr(trainer, "_val_check_time_interval", None) is not None:
            raise ValueError(_VALIDATES_BY_THE_CLOCK)
        self._choose_device()
        self._let_only_the_leader_write()
        overrides.wrap(trainer.strategy, "process_dataloader", self._process_loader)
        overrides.wrap(loop, "advance", self._advance)
        overrides.wrap(trainer.strategy, "training_step", self._training_step)
        overrides.wrap(loop.automatic_optimization, "_training_step", self._keep_result)
        overrides.wrap(loop.manual_optimization, "run", self._optimize_manually)
        overrides.wrap(trainer.precision_plugin, "backward", self._backward)
        overrides.wrap(loop._results, "log", self._log)
        overrides.wrap(trainer._logger_connector, "on_batch_end", self._end_batch)
        overrides.callback(self._end_training)
        overrides.enter_context(self._overrides)

    # Setting up.

    def _choose_device(self) -> None:
        """Each rank of a fixed group sees all the GPUs of its host, and must take its own."""
        place = self._bridge.session.launch.place
        strategy = self._trainer.strategy
        if place is not None and place.device is not None and strategy.root_device.type == "cuda":
            strategy._root_device = torch.device("cuda", place.device)

    def _let_only_the_leader_write(self) -> None:
        """This outlasts the fit, as the function may go on to `trainer.test`."""
        connector = self._trainer._data_connector
        connector.prepare_data = partial(self._prepare_data, connector.prepare_data)
        strategy = self._trainer.strategy
        is_global_zero = property(lambda _: self._bridge.is_leader or self._bridge.is_saving)
        kind = type(strategy)
        strategy.__class__ = type(kind.__name__, (kind,), {"is_global_zero": is_global_zero})
        rank_zero_only.rank = self._bridge.rank

    def _prepare_data(self, prepare: Callable[[], None]) -> None:
        """A later call with the same data module would write files while other workers read."""
        datamodule = self._trainer.datamodule
        is_first_call = not self._prepared_datamodules
        if not is_first_call and (datamodule is None or datamodule in self._prepared_datamodules):
            return
        self._prepared_datamodules.append(datamodule)
        if self._bridge.session.strategy.local_rank == 0:
            prepare()
        if not (is_first_call and self._bridge.is_new_worker):
            self._bridge.broadcast("the end of prepare_data", None)

    def _end_training(self) -> None:
        """The function may go on to read the file, so each worker now writes it, in one move."""
        trainer = self._trainer
        trainer.save_checkpoint = self._bridge.saving()(trainer.save_checkpoint)
        self._bridge.end_training()

    def _process_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        loader = process(loader)
        return giving_whole_batches(loader) if self._trainer.training else loader

    def begin_training(self, model_state: ModelState, save: Save) -> None:
        self._owners = model_state.owners()
        bridge = self._bridge
        if not bridge.is_new_worker:
            # Each worker's logger has picked a folder by itself, and only the leader's is used.
            for callback in self._trainer.checkpoint_callbacks:
                folder = getattr(callback, "dirpath", None)
                callback.dirpath = bridge.broadcast("the folder of ModelCheckpoint", folder)
        # Callbacks decide through these methods whatever depends on the clock or on files.
        strategy = self._trainer.strategy
        self._overrides.set(strategy, "broadcast", self._broadcast)
        self._overrides.set(strategy, "reduce_boolean_decision", self._broadcast)
        bridge.begin_training(model_state, save)

    def _broadcast(self, value: Any, *_: Any, **__: Any) -> Any:
        if self._bridge.is_saving:
            return value
        return self._bridge.broadcast("a broadcast of Lightning's strategy", value)

    # One batch.

    def _model(self) -> list[Any]:
        groups = self._parameter_groups()
        return [self._module, *(parameter for group in groups for parameter in group["params"])]

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [group for each in self._trainer.optimizers for group in each.param_groups]

    def _changed_by_a_step(self) -> list[Any]:
        trainer = self._trainer
        loop = self._epoch_loop
        optimizer_progress = loop.automatic_optimization.optim_progress.optimizer
        counters = (loop.batch_progress, optimizer_progress.step, optimizer_progress.zero_grad)
        return [
            *self._owners,
            *(tracker for each in counters for tracker in (each.total, each.current)),
            *(config.scheduler for config in trainer.lr_scheduler_configs),
            *self._parameter_groups(),
            trainer._logger_connector,
        ]

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if hasattr(fetcher, "iterator_wrapper"):
            raise ValueError(_TAKES_AN_ITERATOR)
        whole, *indexes = next(fetcher)
        batches: list[WholeBatch] = []
        apply_to_collection(whole, WholeBatch, batches.append)

        def train(slices: dict[WholeBatch, Any]) -> None:
            own = apply_to_collection(whole, WholeBatch, slices.__getitem__)
            self._logs.begin()
            advance(_OneBatch((own, *indexes), fetcher.done))

        self._step.run(batches, train)

    def _training_step(self, training_step: Callable[..., Any], *given: Any) -> Any:
        output = training_step(*given)
        if self._module.automatic_optimization:
            self._returned_loss = output.get("loss") if isinstance(output, dict) else output
        return output

    def _keep_result(self, training_step: Callable[[Any], Any], arguments: Any) -> Any:
        self._result = training_step(arguments)
        return self._result

    def _optimize_manually(self, optimize: Callable[[Any], Any], arguments: Any) -> Any:
        updates_before = self._trainer.global_step
        output = optimize(arguments)
        if self._trainer.global_step > updates_before and not self._step.backward_passes:
            raise RuntimeError(_NO_MANUAL_BACKWARD)
        self._share_logs("the end of training_step")
        return output

    def _backward(self, backward: Callable[..., None], loss: Any, *more: Any, **named: Any) -> None:
        run = partial(backward, loss, *more, **named)
        if not self._step.is_in_step:
            run()
            return
        returned = self._returned_loss
        self._returned_loss = None
        notes = self._step.backward(
            run, loss if returned is None else returned, self._logs.of_the_slice()
        )
        self._logs.apply(notes)
        if returned is not None:
            # The module may have kept the loss, and an optimizer such as LBFGS decides by it.
            returned.data.fill_(whole_loss(notes))
            self._result.loss.fill_(whole_loss(notes) / self._trainer.accumulate_grad_batches)
        self._result = None

    def _log(self, log: Callable[..., None], *given: Any, **named: Any) -> None:
        if self._step.is_in_step:
            self._logs.hold_back(log, *given, **named)
        else:
            log(*given, **named)

    def _end_batch(self, end: Callable[[], None]) -> None:
        if self._step.is_in_step:
            self._share_logs("the end of a training batch")
        end()

    def _share_logs(self, purpose: str) -> None:
        self._logs.apply(self._step.exchange(purpose, self._logs.of_the_slice()))
        rank_zero_only.rank = self._bridge.rank
