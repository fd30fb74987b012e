"""The interface of a strategy: how the processes of one trial train together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from budwood.protocol.records import Report, Scalar
from budwood.transport.communicator import Communicator
from budwood.trial.batch_loop import Batch, BatchRequest
from budwood.trial.scorer import Scorer
from budwood.trial.state.objects import Objects

GivenState = Mapping[str, Any] | Callable[[], Mapping[str, Any]]
"""The `checkpoint` argument of `bw.report`."""


@dataclass(frozen=True, kw_only=True)
class StrategySettings:
    """The base of what `strategy=` takes."""

    implementation: ClassVar[str]
    """The module whose `open_process(job, launch, link, sockets)` opens each process of a group."""
    preloaded_modules: ClassVar[tuple[str, ...]] = ()
    """The fork server imports these modules once, so that no worker has to."""

    # Each subclass declares this field itself, so that the field comes last in the subclass's repr.
    if TYPE_CHECKING:
        hang_timeout: float | None = None

    @property
    def is_repeatable(self) -> bool:
        """Whether training up to a step a second time gives the same state."""
        return True


class Strategy(ABC):
    """Carries out the calls of the user's function, for one worker of a trial.

    The step loop calls `enter_loop` once, and then `begin_step` and `end_step` for each step.
    Any method may raise `TrialEnded`.
    """

    can_accumulate: ClassVar[bool] = True
    """Every worker takes part in every batch, so gradients may add up over several batches."""

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def world_size(self) -> int: ...

    @property
    @abstractmethod
    def local_rank(self) -> int: ...

    @property
    @abstractmethod
    def communicator(self) -> Communicator:
        """The ranks that share each batch, and whose gradients `backward` sums."""

    @abstractmethod
    def enter_loop(self, count: int, objects: Objects) -> int:
        """Bring the objects of `bw.steps` to the trial's state. Returns the steps that are left."""

    @abstractmethod
    def begin_step(self) -> int | None:
        """Returns the value of the loop's variable, or None if the loop is over."""

    @abstractmethod
    def end_step(self) -> None:
        """The loop's body has come to its end."""

    @abstractmethod
    def leave_loop(self) -> None:
        """A `break`, a `return` or an exception has left the loop, and which is not yet known.

        This may be called at any time and more than once, also from a finaliser.
        """

    @abstractmethod
    def report(
        self, metrics: dict[str, Scalar], step: int | None, state: GivenState | None
    ) -> None:
        """Carry out `bw.report`."""

    @abstractmethod
    def batches(self, request: BatchRequest) -> Iterator[Batch]:
        """The batches of one loop over `bw.batches` that this worker takes part in."""

    @abstractmethod
    def evaluate(self, scorer: Scorer) -> Any:
        """Score a whole data set. Every worker gets the same result."""

    @abstractmethod
    def broadcast(self, call: str, value: Any) -> Any:
        """Rank 0's value. `call` is the name of the user's call, which all ranks must make."""

    @abstractmethod
    def finish(self, returned: dict[str, Scalar], step: int | None) -> None:
        """The function has returned these metrics."""

    @abstractmethod
    def last_report(self, ended_well: bool) -> Report | None:
        """The metrics that the driver has not had yet, to go with the end of the attempt."""

    def require_support(self, call: str) -> None:  # noqa: B027
        """Raise if this call, such as "bw.barrier", has no meaning under the strategy."""

    def before_backward(self) -> None:  # noqa: B027
        """The function has called `budwood.torch.backward`, or loops over a prepared loader."""

    def offer_state(self) -> None:  # noqa: B027
        """A rank beside the leader is leaving its `for`, where the leader may save the step."""

    def excuse(self, error: BaseException, reason: str, traceback: str) -> str | None:
        """If the trial outlives this error of the function: why this one worker is lost."""
        return None

    def close(self) -> None:  # noqa: B027
        """The attempt is over, however it ended."""
