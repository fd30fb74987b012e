"""Imports the modules that its arguments name, and then runs each page of the manual in a fork.

Each line of the standard input names a script. The script runs in its own folder, and its output
goes to `output.txt` there. The server answers with a line that holds the script's exit code.
"""

import gc
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

OUTPUT = "output.txt"


def serve():
    """Returns a script in each fork, and exits in the server once the input has ended."""
    while line := sys.stdin.readline():
        pid = os.fork()
        if pid == 0:
            return Path(line.strip())
        _, status = os.waitpid(pid, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)
    sys.exit()


def run_as_main(script):
    """Do what `python SCRIPT` does, with no input."""
    os.setsid()
    os.chdir(script.parent)
    with open(os.devnull) as nothing, open(OUTPUT, "w") as output:
        os.dup2(nothing.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = [script.name]
    sys.path[0] = str(script.parent)
    main = ModuleType("__main__")
    main.__file__ = str(script)
    sys.modules["__main__"] = main
    exec(compile(script.read_text(), script, "exec"), vars(main))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()  # The collector would otherwise make each fork copy the libraries' objects.
    run_as_main(serve())
