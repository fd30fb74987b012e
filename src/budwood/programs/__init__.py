"""Trials that are programs, in any language, as `budwood run` starts them.

- `program` is the trial's function: it starts the program, and `pipes` waits for what that sends.
- `command` builds the program's command line from a configuration, and `hydra_overrides` writes
  values for Hydra.
- `reader` finds values in the lines that the program has printed. `output` knows the forms of
  lines, and `reprs` parses the values.
- `listener` turns those values, and the program's messages, into the trial's steps. `sources` holds
  back the values that count only if the program gives no others.
- `advice` has what the user is told.
- `stand_ins` and `for_hydra` are put on the program's `PYTHONPATH`. The first takes the place of
  the `wandb` package, and the second is a plugin for Hydra.
"""
