"""docs/architecture.md leads a reader to code that exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text()


@pytest.mark.parametrize(("name", "file"), re.findall(r"`([A-Z]\w+)`\s\(`([\w/]+\.py)`\)", PAGE))
def test_a_class_is_in_the_file_that_is_named_beside_it(name, file):
    folder = "kernels" if file.startswith("mmcore_kernels") else "core/mmcore"

    assert re.search(rf"^class {name}\b", (ROOT / folder / file).read_text(), re.MULTILINE)


def test_every_file_that_it_names_exists():
    files = re.findall(r"`([\w/]+\.py)`", PAGE)
    folders = [ROOT, ROOT / "core/mmcore", ROOT / "kernels"]

    assert files and [f for f in files if not any((x / f).is_file() for x in folders)] == []
