"""Starting at step 0 from the checkpoint of `start_from`, and telling the user what did not fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from budwood.trial.inherit import optimizer_state, weights
from budwood.trial.inherit.differences import Differences, listed
from budwood.trial.inherit.optimizer_settings import OptimizerSettings
from budwood.trial.inherit.origins import Inherit

if TYPE_CHECKING:
    from budwood.trial.checkpointing.snapshot import Snapshot
    from budwood.trial.found.learned import Learned
    from budwood.trial.found.state import FoundState
    from budwood.trial.state.objects import Objects

_DIFFERS = "the model differs from the checkpoint of start_from ({differences})"
_HAS_GROWN = (
    "{names} kept the old values in the first rows and columns, which is right only if what was "
    "added comes last; rename the layer to start it afresh"
)
_COLUMNS_STAY = (
    "Other layers keep their weights column by column, so a feature that has moved into the place "
    "of a dropped one gets that one's weights; rename such a layer to start it afresh"
)
_MERGED = (
    "{names} are one layer now, but were separate tables in start_from. The layer takes the rows "
    "of {first} only"
)
_MATCHED_BY_NUMBER = "Layers in a list are matched by their numbers, so a new one must come last"
_NAMED_BUT_LEFT = (
    "of the objects of bw.steps, these are not taken from start_from, and start as the function "
    "has built them: {names}. bw.inherited_weights() gives the saved values"
)
_MAY_BE_DATA = (
    "these arrays were taken from start_from as weights: {names}. If any is data, keep it out of "
    "the objects of bw.steps"
)
_NOT_NAMED = (
    "the loop of start_from changed {names}, but here that starts as the function has built it. "
    "Only what is given to bw.steps is inherited, and of a module only its state dict"
)
_UNREADABLE = (
    "the found state of start_from cannot be read for this model ({error!r}), so only what was "
    "given to bw.steps is inherited"
)
_ROWS_LEFT = (
    "{name} has left out {count:,} of the rows of start_from, which are beyond its max_age or "
    "max_memory. To keep them, raise that limit"
)
_OPTIMIZER_LEFT = "this is not taken from start_from, and starts afresh: {what}"


class NewStart:
    """Takes what fits of one checkpoint: first the weights, and then the rest as the loop begins.

    Attributes:
        differences: How the objects differed from the checkpoint, before anything was taken.
    """

    def __init__(
        self, inherit: Inherit, donor: Snapshot, objects: Objects, warn: Callable[[str], None]
    ) -> None:
        self._takes_optimizers = inherit == "weights+optimizer"
        self._donor = donor
        self._objects = objects
        self._warn = warn
        self.differences = self._compare()

    def _compare(self) -> Differences:
        private = self._objects.private
        saved = {name: each for name, each in self._donor.values.items() if name not in private}
        return Differences.between(self._objects.shared, saved)

    def take_weights(self) -> list[str]:
        """Returns the dotted names of the weights that were taken."""
        take = weights.take_whole_models if self._takes_optimizers else weights.take
        return take(self._objects.shared, self._donor.values)

    def tell_of_weights(self, taken_names: list[str], has_taken_by_hand: bool) -> None:
        differences = self.differences
        taken = set(taken_names)
        if differences:
            self._warn(". ".join(self._sentences_about_differences(taken)))
        if warning := differences.warning_about_order():
            self._warn(warning)
        for names in differences.merged:
            self._warn(_MERGED.format(names=listed(names), first=names[0]))
        left = [name for name in differences.learned if name not in taken]
        if left and not has_taken_by_hand:
            self._warn(_NAMED_BUT_LEFT.format(names=listed(left)))
        if arrays := [name for name in differences.plain_attributes if name in taken]:
            self._warn(_MAY_BE_DATA.format(names=listed(arrays)))
        if self._takes_optimizers and differences.with_another_rule:
            tables = listed(differences.with_another_rule)
            what = f"the state of the rows of {tables}, which had another optimizer"
            self._warn(_OPTIMIZER_LEFT.format(what=what))
        if differences.missing_rows:  # The tables were empty, so look at what they hold now.
            for name, count in self._compare().missing_rows.items():
                self._warn(_ROWS_LEFT.format(name=name, count=count))

    def _sentences_about_differences(self, taken: set[str]) -> Iterator[str]:
        differences = self.differences
        yield _DIFFERS.format(differences=differences)
        reshaped = [each.name for each in differences.reshaped]
        if fresh := [name for name in differences.new + reshaped if name not in taken]:
            yield f"These start afresh: {listed(fresh)}"
        if grown := [name for name in reshaped if name in taken]:
            yield _HAS_GROWN.format(names=listed(grown))
        if differences.new and differences.dropped:
            yield _COLUMNS_STAY
        words = [word for name in differences.new + differences.dropped for word in name.split(".")]
        if any(map(str.isdigit, words)):
            yield _MATCHED_BY_NUMBER

    def take_the_rest(self, settings: OptimizerSettings, found: FoundState | None) -> None:
        """Call this once the loop's variables are known, since an optimizer need not be named."""
        donor = self._donor
        learned = self._read_found_state(found)
        if learned is not None and (others := learned.others - set(self.differences.learned)):
            self._warn(_NOT_NAMED.format(names=listed(sorted(others))))
        if not self._takes_optimizers:
            return
        found_states = {} if learned is None else learned.optimizers
        states = optimizer_state.saved_states(donor.values, found_states, donor.notes)
        for what in optimizer_state.take(settings, states, donor.notes):
            self._warn(_OPTIMIZER_LEFT.format(what=what))

    def _read_found_state(self, found: FoundState | None) -> Learned | None:
        donor = self._donor
        if found is None or donor.found is None:
            return None
        from budwood.trial.found.learned import Learned  # Only found state needs these imports.

        parameters = donor.notes.get("parameters", {})
        try:
            return Learned(found.baseline, donor.found, donor.values, parameters)
        except Exception as error:  # The pickle may hold anything, such as a view of an old layer.
            self._warn(_UNREADABLE.format(error=error))
            return None
