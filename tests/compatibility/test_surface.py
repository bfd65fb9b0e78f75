"""The public Python names, hooks, flags and routes are those in surface.txt, and are documented."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

from compatibility import surface
from mmcore.testing.verdicts import CHECKS

REFERENCE = Path(__file__).parents[2] / "docs/plugins.md"


@pytest.fixture(scope="module")
def changes():
    return surface.changes(surface.read(surface.SNAPSHOT.read_text()), surface.current())


def test_nothing_public_is_removed_or_changed(changes):
    breaks, _ = changes

    assert not breaks, "\n".join(["These break what is promised. Undo them:", *breaks])


def test_every_addition_is_recorded(changes):
    _, additions = changes
    advice = f"These break nothing, but are promised for good. If you mean them: {surface.UPDATE}"

    assert not additions, "\n".join([advice, *additions])


@pytest.mark.parametrize(
    ("name", "new", "is_break"),
    [
        ("python f", "(a, b=1, c=2, *, d)", False),
        ("python f", "(a, b=1, *, d=0, e=None)", False),
        ("python f", "(a, c=2, b=1, *, d)", True),
        ("python f", "(a, b=2, *, d)", True),
        ("python f", "(a, b, *, d)", True),
        ("python f", "(x, b=1, *, d)", True),
        ("python f", "(a, *, b=1, d)", True),
        ("python f", "(a, b=1, *, d, e)", True),
        ("hook f", "(e, a, b, d)", False),
        ("hook f", "(a, b)", True),
    ],
)
def test_additions_are_told_from_breaks(name, new, is_break):
    breaks, additions = surface.changes({name: "(a, b=1, *, d)"}, {name: new})

    assert (len(breaks), len(additions)) == (is_break, not is_break)


def test_the_reference_names_everything_that_a_plugin_can_use():
    wanted = {check: check for check in CHECKS}
    for hook, spec in surface.hooks().items():
        wanted |= {f"{hook}({name})": name for name in inspect.signature(spec).parameters}
        wanted[hook] = hook
    for module in map(import_module, surface.MODULES[1:]):
        for name in module.__all__:
            value, wanted[name] = getattr(module, name), name
            if inspect.isclass(value):
                wanted |= {f"{name}.{member}": member for member in surface.members(value)}
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", REFERENCE.read_text(), re.DOTALL))
    named = {*re.findall(r"\w+", code), "__call__"}

    assert [path for path, word in wanted.items() if word not in named] == []
