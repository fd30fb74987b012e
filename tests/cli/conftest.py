import json
import shlex
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from budwood.cli.main import main


@pytest.fixture
def cli():
    """Runs a command line in this process, and gives all that it printed."""

    def call(line, *more, code=0):
        result = CliRunner().invoke(main, [*shlex.split(line), *more], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return call


@pytest.fixture
def write():
    def call(name, text):
        Path(name).write_text(textwrap.dedent(text).lstrip("\n"))

    return call


@pytest.fixture
def echo(write):
    """A program that notes its arguments. Gives a function that reads them, by trial."""
    write(
        "echo.py",
        """
        import json, os, sys
        with open(os.environ["BUDWOOD_TRIAL_DIR"] + "/argv", "w") as file:
            json.dump(sys.argv[1:], file)
        print(json.dumps({"loss": 1}))
        """,
    )
    return lambda path="r": [
        json.loads(file.read_text()) for file in sorted(Path(path).glob("trials/*/argv"))
    ]
