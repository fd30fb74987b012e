"""`bw.ignore`: saying that a variable is no part of the trial's state."""

from __future__ import annotations

from budwood.trial import calls


def ignore(*names: str) -> None:
    """Tell Budwood not to save some variables or warn of them, as no result depends on them.

    Args:
        names: The variables' names, written as Budwood's warnings write them, such as `"stream"` or
            `"self.client"`.

    >>> import budwood as bw
    >>> bw.ignore("stream")
    """
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f'bw.ignore takes the names of variables, as in bw.ignore("stream"), '
                f"not a {type(name).__name__}"
            )
    session = calls.running_session("bw.ignore")
    if session is not None:
        session.parts.finder.ignored.update(names)
