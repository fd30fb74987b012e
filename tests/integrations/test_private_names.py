"""A private name of another library that we use has a check, which fails when that name changes."""

import pytest

from tests.integrations.private_names import CHECKS, NEED_TORCH, Check
from tests.integrations.private_uses import modules_naming, private_uses

NEED_NO_CHECK = {
    "Budwood's own": """
        _changes _dataset _dir _index _inheriting _items _read _rebuild _state _timed_attempts
    """,
    "Python's": """
        _abc_ _asdict _fields _find_and_load _local _make _original_preparation_data _replace
    """,
    "read from pickles, and never looked up": "_builtin_type _core",
    "documented": "_generate_next_value_ _recursive_ _repr_html_ _self_ _target_",
    "a part of a name": "_pytest _sdp _sdp_enabled",
}
"""The names that only look like another library's private ones."""


@pytest.mark.parametrize(
    "check",
    [check for check in CHECKS if check.library not in NEED_TORCH],
    ids=lambda check: check.function.__name__,
)
def test_a_library_is_as_we_expect(check):
    pytest.importorskip(check.library)
    check.run()


def test_each_private_name_in_the_source_has_a_check():
    known = {name for check in CHECKS for name in check.names}
    known.update(*map(str.split, NEED_NO_CHECK.values()))
    unchecked = {name: modules for name, modules in private_uses().items() if name not in known}
    assert not unchecked, "use a public name, add a check to private_names.py, or list it above"


def test_each_checked_name_is_still_in_the_source():
    assert [name for check in CHECKS for name in check.names if not modules_naming(name)] == []


def test_each_way_to_use_a_private_name_is_found():
    source = """if True:
        import os
        from library._module import _imported

        class Ours(Theirs):
            def _overridden(self):
                self._own = self._inherited + self._helper()
                return self._own, os._exit, getattr(self.theirs, "_named", self.theirs._read)

            def _helper(self):
                self.theirs._written = "library._dotted.Class"
    """
    expected = "_dotted _imported _inherited _module _named _overridden _read _written"
    assert sorted(private_uses({"ours.py": source})) == expected.split()


def test_a_failure_names_the_modules_that_rely_on_the_name():
    with pytest.raises(AssertionError, match=r"_base_seed: budwood/integrations/_groups/batches"):
        Check("torch", ["_base_seed"], lambda: object()._base_seed).run()
