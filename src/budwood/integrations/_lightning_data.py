"""Saving and restoring the loaders of a Lightning trainer, and their place in the epoch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from budwood.integrations._data_pass import (
    ARRIVALS_ARE_LOST,
    ORDER_IS_LOST,
    WORKERS_ARE_LOST,
    DataPass,
    LoaderState,
)
from budwood.integrations._overrides import Overrides
from budwood.trial.state import rng

_KEEPS_ITS_OWN_STATE = (
    "the training loader has a state_dict, so Lightning restored it, and it may have resumed with "
    "other samples. A plain DataLoader resumes exactly"
)


class LightningData:
    """Notes how the loaders were made and used, so that a resumed trial can do the same again."""

    def __init__(self, trainer: Any, saved: Mapping[str, Any] | None) -> None:
        self._trainer = trainer
        self._fit_loop = trainer.fit_loop
        self._val_loop = trainer.fit_loop.epoch_loop.val_loop
        self._saved = saved
        self._training = LoaderState([])
        self._validation = LoaderState([])
        self._made: dict[str, Any] = {}
        """The epoch and the random numbers with which the training loaders were made."""
        self._pass: DataPass | None = None
        self._has_own_iterator = False
        """The first epoch uses the iterator that Lightning has made together with the loaders."""
        self._fetcher: Any = None

    def install(self, overrides: Overrides) -> None:
        overrides.wrap(self._fit_loop, "setup_data", self._make_training_loaders)
        overrides.wrap(self._val_loop, "setup_data", self._make_validation_loaders)

    @property
    def can_be_replayed(self) -> bool:
        return self._pass is not None and self._pass.can_be_replayed and not self._is_stateful

    @property
    def _is_stateful(self) -> bool:
        return any(hasattr(loader, "load_state_dict") for loader in self._training.loaders)

    def capture(self) -> dict[str, Any]:
        place = None
        if self._pass is not None:
            place = {
                **self._pass.capture(),
                "has_own_iterator": self._has_own_iterator,
                "fetched": self._fetcher.fetched,
            }
        return {
            "made": self._made,
            "training": self._training.capture(),
            "validation": self._validation.capture(),
            "has_validation": bool(self._validation.loaders),
            "validation_made_in": self._val_loop._last_val_dl_reload_epoch,
            "batches": self._fit_loop.max_batches,
            "place": place,
        }

    def restore(self) -> list[str]:
        """Restore what the loaders hold. Returns the reasons why that may not be exact."""
        saved = self._saved
        assert saved is not None
        self._training.restore(saved["training"])
        self._validation.restore(saved["validation"])
        reasons = []
        if self._is_stateful:
            reasons.append(_KEEPS_ITS_OWN_STATE)
        if saved["place"] is not None and not saved["place"]["can_be_replayed"]:
            reasons.append(ORDER_IS_LOST)
        if saved["place"] is not None and self._training.is_out_of_order:
            reasons.append(ARRIVALS_ARE_LOST)
        if self._training.has_persistent_workers and self._trainer.current_epoch > 0:
            reasons.append(WORKERS_ARE_LOST)
        return reasons

    def begin_epoch(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        """`begin` is Lightning's method that prepares the fetcher for an epoch."""
        data_pass = DataPass(self._training)
        iterator = fetcher.combined_loader._iterator
        begin(fetcher)
        self._has_own_iterator = fetcher.combined_loader._iterator is not iterator
        self._watch(data_pass, fetcher)

    def reenter_epoch(self, fetcher: Any) -> None:
        assert self._saved is not None
        place = self._saved["place"]
        set_sampler_epoch = sys.modules[type(self._fit_loop).__module__]._set_sampler_epoch
        for loader in self._training.loaders:
            set_sampler_epoch(loader, self._trainer.current_epoch)
        data_pass = DataPass(self._training, place)
        self._has_own_iterator = place["has_own_iterator"]
        if self._has_own_iterator and not self._is_stateful:
            iter(fetcher)
        self._watch(data_pass, fetcher)
        if not self._is_stateful:
            # A `training_step` that takes `dataloader_iter` fetches through this wrapper.
            batches = getattr(fetcher, "iterator_wrapper", fetcher)
            data_pass.replay(place, partial(next, batches))
        fetcher.fetched = place["fetched"]

    def end_epoch(self) -> None:
        self._pass = None

    def _watch(self, data_pass: DataPass, fetcher: Any) -> None:
        self._pass = data_pass
        self._fetcher = fetcher
        fetch = partial(data_pass.fetch, partial(next, fetcher.iterator))
        fetcher.iterator = iter(fetch, object())

    def _make_training_loaders(self, make: Callable[[], None]) -> None:
        """Lightning calls this before each epoch, and mostly keeps the loaders that it has."""
        loop = self._fit_loop
        earlier = loop._combined_loader
        if earlier is None and self._saved is not None:
            self._made = self._saved["made"]
            self._make_as_before(make, self._saved)
        elif earlier is None or loop._should_reload_train_dl:
            self._made = {
                "epoch": self._trainer.current_epoch,
                "rng": rng.capture(),
                "validation": self._validation.capture(),
            }
            make()
        else:
            return
        if loop._combined_loader is not None:
            self._training = LoaderState(loop._combined_loader.flattened)

    def _make_as_before(self, make: Callable[[], None], saved: Mapping[str, Any]) -> None:
        made = saved["made"]
        if saved["has_validation"]:
            rng.restore(made["rng"])
            self._remake_validation_loaders(saved["validation_made_in"])
            self._validation.restore(made["validation"])  # It may share a generator with training.
        with Overrides() as overrides:
            for counter in ("processed", "completed"):
                overrides.set(self._fit_loop.epoch_progress.current, counter, made["epoch"])
            # Lightning gives a loader its own state back only while the loop is restarting.
            wants_state = saved["place"] is not None or self._trainer.max_steps != -1
            overrides.set(self._fit_loop, "_restarting", wants_state)
            rng.restore(made["rng"])
            make()

    def _remake_validation_loaders(self, epoch: float) -> None:
        self._trainer.validating = True
        self._val_loop.setup_data()
        self._trainer.training = True
        self._val_loop._last_val_dl_reload_epoch = epoch
        for loader in self._validation.loaders:
            if getattr(loader, "persistent_workers", False):
                iter(loader)  # Such a loader draws a seed only the first time that it is used.

    def _make_validation_loaders(self, make: Callable[[], None]) -> None:
        earlier = self._val_loop._combined_loader
        is_reloaded = earlier is None or self._val_loop._should_reload_val_dl
        make()
        if is_reloaded and self._val_loop._combined_loader is not None:
            self._validation = LoaderState(self._val_loop._combined_loader.flattened)
