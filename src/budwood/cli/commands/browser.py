"""The commands that show a run in a browser."""

from __future__ import annotations

from pathlib import Path

import click

import budwood as bw
from budwood.cli import flags


@click.command()
@flags.folder_argument
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="The port to serve on. [8377, or else any free one]",
)
@click.option("--open", "opens_browser", is_flag=True, help="Open the dashboard in a browser.")
def dashboard(folder: str, port: int | None, opens_browser: bool) -> None:
    """Serve a live view of a run, to this machine only.

    \b
    Example:
      budwood dashboard runs/first --open
    """
    from budwood.dashboard.server import serve

    def announce(url: str) -> None:
        click.echo(f"The dashboard is at {url} until Ctrl-C.")
        if opens_browser:
            click.launch(url)

    serve(folder, port, announce)


@click.command()
@flags.folder_argument
@click.argument("file", default="report.html")
@flags.where_flag
def report(folder: str, file: str, where: str | None) -> None:
    """Write the dashboard's views to one HTML file, by default report.html.

    \b
    Example:
      budwood report runs/first first.html
    """
    from budwood.dashboard.report import to_html

    html = to_html(bw.load(folder), where)
    Path(file).write_text(html, encoding="utf-8")
    click.echo(f"Wrote {file}.")
