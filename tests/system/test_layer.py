"""Only `budwood.system` may ask which system this is."""

import re
from pathlib import Path

import pytest

import budwood

SIGNS_OF_A_SYSTEM = re.compile(
    r"""
    \bsys\.platform\b | \bos\.(name|uname)\b
    | ^\s*(import|from)\ (platform|fcntl|resource|msvcrt|winreg|pwd|termios)\b
    | \b(has|get)attr\((os|signal|socket|select|mmap),\ *"
    | ["']/(proc|sys)/
    | \b(os\.(fsync|memfd_create|sched_[gs]etaffinity)|socket\.(MSG_\w+|send_fds|recv_fds))\b(?!`)
    | \bselect\.select\(
    """,
    re.MULTILINE | re.VERBOSE,
)


def test_no_other_module_asks_for_the_system():
    package = Path(budwood.__file__).parent
    files = [file for file in package.rglob("*.py") if file.parent != package / "system"]
    found = [
        f"{file.relative_to(package)}: {match[0].strip()}"
        for file in files
        for match in SIGNS_OF_A_SYSTEM.finditer(file.read_text(encoding="utf-8"))
    ]
    assert package / "files.py" in files
    assert found == []


@pytest.mark.parametrize(
    "code", ['if sys.platform == "linux":', "    import fcntl", 'hasattr(os, "fork")', '"/proc/1"']
)
def test_a_question_about_the_system_would_be_found(code):
    assert SIGNS_OF_A_SYSTEM.search(code)
