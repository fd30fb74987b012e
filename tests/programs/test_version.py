from pathlib import Path

from budwood.programs.command import CommandTemplate
from budwood.programs.output import compile_patterns
from budwood.programs.program import Program


def test_the_version_has_the_form_that_run_folders_hold():
    Path("train.sh").write_text("echo loss=1")
    command = CommandTemplate(["lr"])
    for word in ("sh", "train.sh", "-r{lr}{{x}}", "{args}"):
        command.add(word)
    program = Program("train", command, compile_patterns(["loss=(.)"]), real_wandb=False)
    assert program.version() == (
        "([('sh',), ('train.sh',), ('-r', _Macro(name='lr', is_parameter=True), '{x}'), "
        "(_Macro(name='args', is_parameter=False),)], [re.compile('loss=(.)')], 558244496)"
    )
