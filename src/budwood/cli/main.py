"""The commands in one group, and errors as exit codes."""

from __future__ import annotations

from typing import Any

import click

import budwood
from budwood.cli import reading, starting, steering, viewing
from budwood.cli.options import Mistake, in_flag_words
from budwood.errors import BudwoodError, MissingExtra, RunFailed

_EXIT_CODES = """\b
Exit codes: 0 done; 1 the run failed, has no result, or cannot be used;
2 bad input; 130 Ctrl-C.

\b
Example:
  budwood run -p 'lr=loguniform(1e-4, 1)' --minimize loss --trials 30 \\
      --path runs/first -- python train.py
  budwood dashboard runs/first
"""


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click deals with `| head`.
        except (RunFailed, OSError) as error:
            raise click.ClickException(str(error)) from None
        except Mistake as error:
            raise _BadInput(str(error)) from None
        except (ValueError, TypeError, MissingExtra) as error:
            raise _BadInput(in_flag_words(str(error))) from None
        except BudwoodError as error:
            raise click.ClickException(in_flag_words(str(error))) from None
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(
    cls=_Commands,
    commands=[
        starting.run,
        starting.train,
        reading.status,
        reading.trials,
        reading.best,
        reading.log,
        reading.export,
        steering.stop,
        steering.resize,
        viewing.dashboard,
        viewing.report,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_EXIT_CODES,
)
@click.version_option(budwood.__version__, prog_name="budwood")
def main() -> None:
    """Tune any program, train elastically, and look at the results."""
