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
from budwood.system import signals

_SIGNALS = ("SIGTERM", "SIGINT", "SIGALRM", "SIGUSR1")
"""The signals that training code handles. Torch's loaders set a handler of SIGCHLD only once."""
_NEW_LOGGER = {"level": 0, "handlers": [], "propagate": True, "disabled": False}


def of_interpreter(_: Any) -> list[Switch]:
    # The public forms of the variables and of the handlers are many times slower to read.
    get_variables = partial(getattr, os.environ, "_data")
    get_handler = sys.modules["_signal"].getsignal
    numbers = signals.existing(*_SIGNALS)
    return [
        Switch("os.environ", get_variables, _set_variables),
        _list_switch(sys, "path"),
        _list_switch(sys, "argv"),
        Switch("the recursion limit", sys.getrecursionlimit, sys.setrecursionlimit, 1000),
        Switch("the filters of warnings", partial(getattr, warnings, "filters"), _set_filters),
        Switch("garbage collection", gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
        Switch("the profiler", sys.getprofile, sys.setprofile),
        *(
            Switch(
                f"signal {number}",
                partial(get_handler, number),
                partial(_set_signal_handler, number),
            )
            for number in numbers
        ),
    ]


def _list_switch(module: Any, name: str) -> Switch:
    read = partial(getattr, module, name)
    return Switch(f"{module.__name__}.{name}", read, lambda old: refill(read(), old))


def _set_variables(encoded: dict[Any, Any]) -> None:
    wanted = {os.fsdecode(name): os.fsdecode(value) for name, value in encoded.items()}
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    for name, value in wanted.items() - os.environ.items():
        os.environ[name] = value


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # This also makes Python forget which warnings it has filtered.
    refill(warnings.filters, filters)


def _set_signal_handler(number: int, handler: Any) -> None:
    if number == signals.ALARM:
        signal.alarm(0)  # An alarm that the trial has left would kill the next trial.
    signal.signal(number, handler)


def of_logging(logging: Any) -> list[Switch]:
    root = logging.getLogger()
    named_loggers = root.manager.loggerDict

    def read() -> dict[tuple[str, str], Any]:
        """Returns only what differs from a new logger, so that making a logger is no change."""
        settings: dict[tuple[str, str], Any] = {}
        if not named_loggers:
            return settings
        for name, logger in named_loggers.copy().items():
            if type(logger) is logging.PlaceHolder:
                continue
            if logger.level or logger.handlers or logger.disabled or not logger.propagate:
                for setting, default in _NEW_LOGGER.items():
                    if (value := getattr(logger, setting)) != default:
                        settings[name, setting] = value
        return settings

    def write(settings: dict[tuple[str, str], Any]) -> None:
        for name, logger in named_loggers.copy().items():
            if type(logger) is logging.PlaceHolder:
                continue
            wanted = {key: settings.get((name, key), new) for key, new in _NEW_LOGGER.items()}
            _set_log_handlers(logger, wanted["handlers"])
            logger.propagate = wanted["propagate"]
            logger.disabled = wanted["disabled"]
            if logger.level != wanted["level"]:
                logger.setLevel(wanted["level"])

    return [
        Switch("the root logger's level", partial(getattr, root, "level"), root.setLevel),
        Switch(
            "the root logger's handlers",
            partial(getattr, root, "handlers"),
            partial(_set_log_handlers, root),
        ),
        Switch("the named loggers", read, write),
        Switch("logging.disable", partial(getattr, root.manager, "_disable"), logging.disable, 0),
    ]


def _set_log_handlers(logger: Any, handlers: list[Any]) -> None:
    for handler in logger.handlers:
        if handler not in handlers:
            handler.flush()  # It is not closed, as the next trial may add it again.
    logger.handlers = list(handlers)


def of_socket(socket: Any) -> list[Switch]:
    return [Switch("the timeout of sockets", socket.getdefaulttimeout, socket.setdefaulttimeout)]


def of_decimal(decimal: Any) -> list[Switch]:
    def write(precision: int) -> None:
        decimal.getcontext().prec = precision

    default = decimal.DefaultContext.prec
    return [Switch("decimal's precision", lambda: decimal.getcontext().prec, write, default)]


def of_multiprocessing(multiprocessing: Any) -> list[Switch]:
    read = partial(multiprocessing.get_start_method, allow_none=True)
    write = partial(multiprocessing.set_start_method, force=True)
    return [Switch("the start method of multiprocessing", read, write, None)]
