"""The rules of a run, as a state machine: events go in and commands come out.

Nothing here does I/O or reads a clock. Start with `machine.py`, which routes each event.

- `state` holds the trials and the indexes over them, and `outbox` collects the commands.
- `changes` tells each index which trials have changed, so that no event looks at all of them.
- `trials` takes each trial from its creation through its attempts to its end.
- `resources` gives out cores and GPUs, and finds work for the slots that are free.
- `retention` decides which checkpoints are kept, and which trials are donors.
- `groups` makes the processes of one attempt look like one process to all the rest.
- `algorithms` and `view` are the public interface of searchers and schedulers.
- `ask_tell` is the core of `bw.Tuner`, whose trials the user runs.
"""
