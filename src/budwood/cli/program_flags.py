"""The flag of `budwood run` that says where a program's results are."""

from __future__ import annotations

import click

from budwood.cli.flags import one_of

RESULTS_FROM_FLAG = click.Option(
    ["--results-from"],
    type=one_of("stdout", "stderr", "tensorboard"),
    help="Where the objective is logged, so that it is read while the program runs.",
)
