"""Turning the help texts of the `budwood` command into Markdown."""

import inspect
import re
import textwrap

import click

from budwood.cli.main import main
from manual.docstrings import MissingDescription
from manual.markdown import fenced, join_blocks, one_line

_INTRODUCTION = """\
This page has the same text as `budwood COMMAND --help`. `python -m budwood` is the same program.
`RUN` stands for a run folder, whether Python or the command line made it. Most options mean the
same as the arguments of [`bw.tune`](running.md#bwtune). For example, `--max-steps` is `max_steps`.
`--target` adds the scheduler [`bw.Target`](algorithms.md#bwtarget).

For examples, see [Work with runs from the shell](../../guides/command-line.md) and
[Tune any program from the command line](../../guides/programs.md). The JSON output and the exit
codes are described in [Output of the commands](../command-output.md)."""
_CODE_IN_HELP = re.compile(
    r"""(?<!\w)'[^']+'  # Quoted text, such as 'a<b'.
    | (?<!\w)--[\w=-]+  # An option.
    | \{\w+\}  # A macro.
    | \w+\([^)]*\)  # A call.
    | \b(?:bw|wandb)\.\w+""",
    re.VERBOSE,
)


def command_line_page() -> str:
    group = click.Context(main, info_name="budwood")
    sections = [
        _section(click.Context(command, parent=group, info_name=name))
        for name, command in main.commands.items()
    ]
    return join_blocks(["# Command line", _INTRODUCTION, *sections])


def _section(context: click.Context) -> str:
    command = context.command
    if not command.help:
        raise MissingDescription(f"{context.command_path} has no help text")
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    blocks = [f"## `{context.command_path}`", fenced("text", usage)]
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        if paragraph.startswith("\b"):  # This marks lines that click does not wrap.
            _, title, examples = paragraph.split("\n", 2)
            blocks += [title, fenced("shell", textwrap.dedent(examples))]
        else:
            blocks.append(_as_markdown(paragraph))
    options = [_row(context, each) for each in command.params if isinstance(each, click.Option)]
    if options:
        blocks.append("\n".join(["| Option | Meaning | Default |", "|---|---|---|", *options]))
    return join_blocks(blocks)


def _row(context: click.Context, option: click.Option) -> str:
    if not option.help:
        raise MissingDescription(f"{context.command_path} {option.opts[0]} has no help text")
    usage, _ = option.get_help_record(context)
    text, _, default = option.help.partition(" [")  # A help text ends with the default in brackets.
    text = _as_markdown(text)
    if isinstance(option.type, click.Choice):
        # Click puts bars between the choices, which would end the table's cell.
        usage = f"{option.opts[0]} WORD"
        choices = ", ".join(f"`{choice}`" for choice in option.type.choices)
        text = f"{text} The choices are {choices}."
    if option.multiple:
        text += " This option may be repeated."
    return f"| `{usage}` | {text} | {_as_markdown(default.removesuffix(']'))} |"


def _as_markdown(text: str) -> str:
    return _CODE_IN_HELP.sub(lambda match: f"`{match[0]}`", one_line(text))
