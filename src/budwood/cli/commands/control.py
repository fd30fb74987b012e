"""The commands that ask something of a running driver."""

from __future__ import annotations

import click

import budwood as bw
from budwood.cli import flags
from budwood.wording import plural


@click.command()
@flags.folder_argument
@click.option(
    "--wait/--no-wait", default=True, help="Whether to wait until the run has ended. [yes]"
)
def stop(folder: str, wait: bool) -> None:
    """End a run cleanly. Its trials are saved, and it can be continued.

    \b
    Example:
      budwood stop runs/first
    """
    from budwood.api.control import stop_run

    stop_run(folder, wait)
    click.echo("The run has stopped." if wait else "The run will stop.")


@click.command()
@flags.folder_argument
@click.argument("workers", type=flags.WHOLE_NUMBER)
def resize(folder: str, workers: int) -> None:
    """Change the number of workers of a running job.

    WORKERS must lie in the range that the job was started with.

    \b
    Example:
      budwood resize runs/job 2
    """
    bw.resize(folder, workers)
    click.echo(f"Asked the job to use {plural(workers, 'worker')}.")
