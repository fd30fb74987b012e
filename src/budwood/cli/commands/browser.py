"""The commands that show a run in a browser."""

from __future__ import annotations

from pathlib import Path

import click

import budwood as bw
from budwood.cli import flags


@click.command()
@flags.folder_argument
@click.argument("others", metavar="[OTHER_RUN]...", nargs=-1)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="The port to serve on. [8377, or else any free one]",
)
@click.option("--open", "opens_browser", is_flag=True, help="Open the dashboard in a browser.")
def dashboard(folder: str, others: tuple[str, ...], port: int | None, opens_browser: bool) -> None:
    """Serve a live view of a run, to this machine only.

    With several runs, the dashboard compares them.

    \b
    Examples:
      budwood dashboard runs/first --open
      budwood dashboard runs/first runs/second
    """
    from budwood.dashboard.server import serve

    def announce(url: str) -> None:
        click.echo(f"The dashboard is at {url} until Ctrl-C.")
        if opens_browser:
            click.launch(url)

    serve([folder, *others], port, announce)


@click.command()
@flags.folder_argument
@click.argument("file", default="report.html")
@flags.where_flag
@click.option(
    "--compare",
    "others",
    metavar="OTHER_RUN",
    multiple=True,
    help="Add a comparison with this run.",
)
def report(folder: str, file: str, where: str | None, others: tuple[str, ...]) -> None:
    """Write the dashboard's views to one HTML file, by default report.html.

    \b
    Example:
      budwood report runs/first first.html
    """
    from budwood.dashboard.report import to_html

    html = to_html(bw.load(folder), where, [bw.load(other) for other in others])
    Path(file).write_text(html, encoding="utf-8")
    click.echo(f"Wrote {file}.")
