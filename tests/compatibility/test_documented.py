"""Everything that a plugin or its tests can use is documented, in its own place."""

import re
from importlib import import_module
from pathlib import Path

import pytest

from compatibility import documented, surface
from mmcore.plugin import ImageOptions, PiecePlan
from mmcore.testing.verdicts import CHECKS

DOCS = Path(__file__).parents[2] / "docs"
NAMES = {"PiecePlan": PiecePlan, "mmcore_graphs": surface.hooks()["mmcore_graphs"]}
PAGE = """
## `PiecePlan`

| `cost` | patches in |
| `rows` | rows out |

## `mmcore_graphs(config)`

Says what may be captured.
"""


def test_the_reference_documents_everything_that_a_plugin_can_use():
    pages = [(DOCS / name).read_text() for name in ("plugin-reference.md", "plugin-testing.md")]
    names = surface.hooks()
    for module in map(import_module, surface.MODULES[1:]):
        names |= {name: getattr(module, name) for name in module.__all__}

    assert list(documented.missing(pages, names)) == []


def test_each_check_has_a_row_in_the_kits_table():
    [table] = re.findall(
        r"^\| Check \|.*?\n\n", (DOCS / "plugin-testing.md").read_text(), re.S | re.M
    )

    assert tuple(entry.name for entry in documented.entries(f"# Checks\n{table}")) == CHECKS


@pytest.mark.parametrize(
    ("old", "new", "left_out"),
    [
        ("", "", []),
        ("| `rows` | rows out |", "It has `rows` too.", ["PiecePlan.rows"]),
        ("| `rows` | rows out |", "| `other` | as for `rows` |", ["PiecePlan.rows"]),
        ("| `rows` | rows out |", "| `rows` | |", ["PiecePlan.rows"]),
        ("| `rows` | rows out |", "```\n| `rows` | rows out |\n```", ["PiecePlan.rows"]),
        ("| `rows`", "## `ImagePlan`\n| `rows`", ["PiecePlan.rows"]),
        ("| `rows`", "## `ImagePlan`\n| `PiecePlan.rows`", []),
        ("(config)`\n", "()`\n\nIt takes `config`.", ["mmcore_graphs(config)"]),
        ("## `mmcore_graphs(config)`", "See `mmcore_graphs(config)`.", ["mmcore_graphs"]),
        ("Says what may be captured.", "", ["mmcore_graphs"]),
    ],
)
def test_a_mention_is_not_documentation(old, new, left_out):
    assert list(documented.missing([PAGE.replace(old, new)], NAMES)) == left_out


def test_a_method_lists_its_parameters():
    page = "## `ImageOptions`\n| `low_detail`, `settings`, `scale` | a |\n| `scaled()` | `size` |"

    left_out = documented.missing([page], {"ImageOptions": ImageOptions})

    assert list(left_out) == ["ImageOptions.scaled(size)"]
