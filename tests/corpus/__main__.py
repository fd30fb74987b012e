"""`python -m tests.corpus [FILE ...] [-k TEXT]` prints a verdict for each loop in the files."""

import json
import sys
import textwrap
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import click

from tests.corpus import discovery
from tests.corpus.harness import Verdict, judge
from tests.preload import preload


@click.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-k", "texts", multiple=True, help="Only the loops with this text in their names.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each loop.")
def main(files, texts, as_json):
    """Judge the loops in FILES, or else those of the corpus.

    A loop is a function that takes only `config`, and that nothing else in its file calls. It gets
    the file's CONFIG, or else {"lr": 0.05}.
    """
    loops = {
        name: discovery.load(path, name)
        for path in files or discovery.CORPUS
        for name in discovery.loop_names(path)
        if not texts or any(text in name for text in texts)
    }
    if not loops:
        raise click.UsageError("no loop was found; see --help for what counts as one")
    preload()

    counts = Counter()
    for name, loop in loops.items():
        judgement = judge(loop)
        counts[judgement.verdict] += 1
        if as_json:
            click.echo(json.dumps({"name": name, **asdict(judgement)}))
            continue
        click.echo(f"{judgement.verdict:<18} {name}")
        for line in judgement.evidence:
            click.echo(textwrap.indent(line, "    "))
    if not as_json:
        click.echo(", ".join(f"{counts[verdict]} {verdict}" for verdict in counts))
        sys.exit(1 if counts[Verdict.SILENTLY_WRONG] else 0)


main()
