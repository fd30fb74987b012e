"""Trials that are programs, in any language, as `budwood run` starts them.

- `program` is the trial's function: it starts the program, and waits for its output and messages.
- `command` builds the program's command line from a configuration.
- `output` finds values in a line that the program has printed.
- `listener` turns those values, and the program's messages, into the trial's steps.
- `stand_ins` is put on the program's `PYTHONPATH`, and takes the place of the `wandb` package.
"""
