"""What `mmcore plugin new` writes."""

import re
import subprocess
import sys

import pytest

from mmcore.cli import main
from support.scaffolded import QUICK_CHECKS, checked_here


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "family"),
    [("Grey-Heron", "grey_heron"), ("mmcore-3d.v2", "3d_v2"), ("w" * 32, "w" * 32), ("a", "a")],
)
def test_a_new_plugin_has_a_normalised_name_and_clean_code(desk, name, family):
    assert main(["plugin", "new", name]) == 0

    folder = desk / f"mmcore-{family.replace('_', '-')}"
    assert f'{family} = "mmcore_{family}.hooks"' in (folder / "pyproject.toml").read_text()
    assert (folder / f"mmcore_{family}/hooks.py").is_file()
    for command in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, folder], check=True)


@pytest.mark.parametrize(
    "name", ["", "a/b", "../a", "two words", "héron", "a--b", "text", "w" * 33]
)
def test_a_bad_name_is_refused_and_nothing_is_written(desk, name, capsys):
    assert main(["plugin", "new", name]) == 1

    assert re.search("name", capsys.readouterr().err)
    assert list(desk.iterdir()) == []


def test_an_existing_folder_is_left_alone(desk, capsys):
    (desk / "mmcore-heron").mkdir()
    (desk / "mmcore-heron/README.md").write_text("mine")

    assert main(["plugin", "new", "heron"]) == 1

    assert "already exists" in capsys.readouterr().err
    assert [file.read_text() for file in (desk / "mmcore-heron").iterdir()] == ["mine"]


def test_the_tiny_checkpoint_is_never_written_over_another(heron, text_model, monkeypatch, capsys):
    from mmcore_heron import tiny

    monkeypatch.setattr(sys, "argv", ["tiny", text_model])

    with pytest.raises(SystemExit):
        tiny.main()

    assert "holds other files" in capsys.readouterr().err


def test_the_scaffold_passes_the_checks_that_need_no_sweep(heron, tiny_heron):
    verdicts = checked_here(tiny_heron, *QUICK_CHECKS)

    assert [str(one) for one in verdicts.values() if one.status != "passed"] == []
