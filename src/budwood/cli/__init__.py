"""The `budwood` command.

`main.py` joins the commands in `commands/`, whose flags are in `flags.py`. For `budwood run`,
`program_search.py` merges the flags with what `files/` reads from a run file or a sweep file.
"""
