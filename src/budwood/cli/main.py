"""The entry point of the `budwood` command, which turns errors into messages and exit codes."""

from __future__ import annotations

from typing import Any

import click

import budwood
from budwood.cli.commands import browser, control, results, start
from budwood.cli.flags import with_flag_names
from budwood.cli.input_error import InputError
from budwood.errors import BudwoodError, MissingExtra, RunFailed
from budwood.terminal import unencodable_text_escaped

_EXIT_CODE_AFTER_CTRL_C = 130
_EPILOG = """\b
Exit codes: 0 done; 1 the run failed, has no result, or cannot be used,
or the verdict of verify is not Exact; 2 bad input; 130 Ctrl-C.

\b
Example:
  budwood run -p 'lr=loguniform(1e-4, 1)' --minimize loss --trials 30 \\
      --path runs/first -- python train.py
  budwood dashboard runs/first
"""


class _BadInput(click.ClickException):
    """An error after which no work has been started."""

    exit_code = 2


class _CommandGroup(click.Group):
    """A group that shows expected errors as one line, with no traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Returns the commands in the order in which they were given, not by the alphabet."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with unencodable_text_escaped():  # A pipe of Windows takes few characters.
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click ends quietly if the output is cut off, as by `| head`.
        except (RunFailed, OSError) as error:
            raise click.ClickException(str(error)) from None
        except InputError as error:
            raise _BadInput(str(error)) from None
        except (ValueError, TypeError, MissingExtra) as error:
            raise _BadInput(with_flag_names(str(error))) from None
        except BudwoodError as error:
            raise click.ClickException(with_flag_names(str(error))) from None
        except KeyboardInterrupt:
            ctx.exit(_EXIT_CODE_AFTER_CTRL_C)


@click.group(
    cls=_CommandGroup,
    commands=[
        start.run,
        start.train,
        start.verify,
        results.status,
        results.trials,
        results.best,
        results.log,
        results.export,
        control.stop,
        control.resize,
        browser.dashboard,
        browser.report,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_EPILOG,
)
@click.version_option(budwood.__version__, prog_name="budwood")
def main() -> None:
    """Tune any program, train on a changing number of workers, and look at the results."""
