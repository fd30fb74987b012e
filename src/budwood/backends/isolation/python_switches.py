"""The switches of Python itself. Each function takes a module, and returns that module's."""

from __future__ import annotations

import gc
import os
import signal
import sys
import warnings
from functools import partial
from typing import Any

from budwood.backends.isolation.switch import Switch, refill

_SIGNALS = ("SIGTERM", "SIGINT", "SIGALRM", "SIGUSR1")
"""The signals that training code handles. Torch's loaders set a handler of SIGCHLD only once."""
_DECIMAL_SETTINGS = ("prec", "rounding")
_NEW_LOGGER = {"level": 0, "handlers": [], "propagate": True, "disabled": False}


def of_interpreter(_: Any) -> list[Switch]:
    # The public forms of the variables and of the handlers are many times slower to read.
    variables = os.environ._data  # type: ignore[attr-defined]
    get_handler = sys.modules["_signal"].getsignal
    numbers = [int(getattr(signal, name)) for name in _SIGNALS if hasattr(signal, name)]
    return [
        Switch("os.environ", lambda: variables, _set_variables),
        Switch("sys.path", lambda: sys.path, lambda path: refill(sys.path, path)),
        Switch("sys.argv", lambda: sys.argv, lambda argv: refill(sys.argv, argv)),
        Switch("the recursion limit", sys.getrecursionlimit, sys.setrecursionlimit, 1000),
        Switch("the filters of warnings", lambda: warnings.filters, _set_filters),
        Switch("garbage collection", gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
        Switch("the profiler", sys.getprofile, sys.setprofile),
        *(
            Switch(f"signal {number}", partial(get_handler, number), partial(_set_handler, number))
            for number in numbers
        ),
    ]


def _set_variables(encoded: dict[Any, Any]) -> None:
    wanted = {os.fsdecode(name): os.fsdecode(value) for name, value in encoded.items()}
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    for name, value in wanted.items() - os.environ.items():
        os.environ[name] = value


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # This also makes Python forget which warnings it has filtered.
    refill(warnings.filters, filters)


def _set_handler(number: int, handler: Any) -> None:
    if number == signal.SIGALRM:
        signal.alarm(0)  # An alarm that the trial has left would kill the next trial.
    signal.signal(number, handler)


def of_logging(logging: Any) -> list[Switch]:
    root = logging.getLogger()
    named_loggers = root.manager.loggerDict

    def loggers() -> list[Any]:
        return [root, *(each for each in list(named_loggers.values()) if hasattr(each, "level"))]

    def read() -> dict[tuple[str, str], Any]:
        """Returns only what differs from a new logger, so that making a logger is no change."""
        settings = {("root", "level"): root.level, ("root", "handlers"): root.handlers}
        for name, logger in named_loggers.copy().items():
            if type(logger) is logging.PlaceHolder:
                continue
            if logger.level or logger.handlers or logger.disabled or not logger.propagate:
                for setting, default in _NEW_LOGGER.items():
                    if (value := getattr(logger, setting)) != default:
                        settings[name, setting] = value
        return settings

    def write(settings: dict[tuple[str, str], Any]) -> None:
        for logger in loggers():
            wanted = {
                key: settings.get((logger.name, key), new) for key, new in _NEW_LOGGER.items()
            }
            for handler in logger.handlers:
                if handler not in wanted["handlers"]:
                    handler.flush()  # It is not closed, as the next trial may add it again.
            logger.handlers = list(wanted["handlers"])
            logger.propagate = wanted["propagate"]
            logger.disabled = wanted["disabled"]
            if logger.level != wanted["level"]:
                logger.setLevel(wanted["level"])

    return [
        Switch("the loggers", read, write),
        Switch("logging.disable", lambda: root.manager.disable, logging.disable, 0),
    ]


def of_socket(socket: Any) -> list[Switch]:
    return [Switch("the timeout of sockets", socket.getdefaulttimeout, socket.setdefaulttimeout)]


def of_decimal(decimal: Any) -> list[Switch]:
    def setting(name: str) -> Switch:
        return Switch(
            f"decimal's {name}",
            lambda: getattr(decimal.getcontext(), name),
            lambda value: setattr(decimal.getcontext(), name, value),
            getattr(decimal.DefaultContext, name),
        )

    return [setting(name) for name in _DECIMAL_SETTINGS]


def of_multiprocessing(multiprocessing: Any) -> list[Switch]:
    read = partial(multiprocessing.get_start_method, allow_none=True)
    write = partial(multiprocessing.set_start_method, force=True)
    return [Switch("the start method of multiprocessing", read, write, None)]
