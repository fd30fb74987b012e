"""Makes `python -m budwood` the same program as the `budwood` command."""

from budwood.cli.main import main

if __name__ == "__main__":
    main(prog_name="budwood")
