"""`bw.ignore`: saying that a variable is no part of the trial's state."""

from __future__ import annotations

from budwood.trial import calls


def ignore(*names: str) -> None:
    """Neither save these variables nor warn of them, as the results do not depend on them.

    A name is written as a warning gives it, such as "stream" or "self.client".

    >>> ignore("stream")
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
