"""`mmcore plugin list` and `check`, as a user meets them."""

import pytest

from mmcore.cli import main
from mmcore.testing.verdicts import CHECKS
from support.plugins import install_plugin
from support.scaffolded import installed_heron

MERGE = "    return torch.cat(list(tiles))"


def test_the_list_shows_versions_families_and_failures(heron, tmp_path, monkeypatch, capsys):
    install_plugin(tmp_path, "broken", "import no_such_library")
    monkeypatch.syspath_prepend(install_plugin(tmp_path, "future", "MMCORE_API_VERSION = 7"))

    assert main(["plugin", "list"]) == 0

    rows = {
        line.split()[0]: " ".join(line.split()) for line in capsys.readouterr().out.splitlines()
    }
    assert rows["heron"] == "heron mmcore-heron 0.1.0 1 heron"
    assert rows["text"].endswith("1 llama, mistral")
    assert rows["broken"].endswith("ModuleNotFoundError: No module named 'no_such_library'")
    assert "1.0 7 failed to load: it needs plugin API 7, but this mmcore has 5" in rows["future"]


def test_a_failure_does_not_stop_the_checks_and_sets_the_status(tiny_heron, tmp_path, capsys):
    with installed_heron(tmp_path, [("model.py", MERGE, f"    tiles[0].mul_(2)\n{MERGE}")]):
        status = main(["plugin", "check", tiny_heron, "--checks", "weights,merge"])

    lines = capsys.readouterr().out.splitlines()
    assert status == 1
    assert lines[0].startswith("FAILED  merge      mmcore_merge: changed the pieces")
    assert lines[1].strip() == "Smallest input: a 1x1 image"
    assert lines[2].startswith("passed  weights")
    assert lines[3] == "1 passed, 1 failed, 0 skipped"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "Name one checkpoint"), (["x", "--checks", "row"], "There is no check 'row'")],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    assert main(["plugin", "check", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_missing_or_unclaimed_checkpoint_is_an_error(tiny_heron, tmp_path, capsys):
    assert main(["plugin", "check", str(tmp_path / "nothing")]) == 1
    assert "There is no folder" in capsys.readouterr().err

    assert main(["plugin", "check", tiny_heron]) == 1
    output = capsys.readouterr().out
    assert "No installed plugin serves" in output
    assert output.endswith(f"0 passed, 1 failed, {len(CHECKS) - 1} skipped\n")
