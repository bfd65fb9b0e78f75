"""`mmcore plugin new`, `list` and `check`, as a user meets them."""

import re
import shutil
import subprocess
import sys

import pytest

from mmcore.cli import main
from mmcore.testing import check_plugin
from mmcore.testing.verdicts import CHECKS
from support.plugins import install_plugin
from support.scaffolded import checked_here, installed_heron

PLAN, MERGE = "    return ImagePlan(", "    return torch.cat(list(tiles))"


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
    assert "1.0 7 failed to load: it needs plugin API 7, but this mmcore has 1" in rows["future"]


def test_the_scaffold_passes_the_checks_that_need_no_sweep(heron, tiny_heron):
    checks = [check for check in CHECKS if check not in ("rows", "profile", "sharded")]

    verdicts = checked_here(tiny_heron, *checks)

    assert [str(one) for one in verdicts.values() if one.status != "passed"] == []


def test_what_is_skipped_is_said_with_its_reason(heron, tiny_heron):
    checks = ("graphs", "weights", "reference")

    verdicts = checked_here(tiny_heron, *checks, load_format="dummy", enforce_eager=True)

    assert [(one.status, one.text.split()[0]) for one in verdicts.values()] == [
        ("skipped", "--enforce-eager"),
        ("skipped", "--load-format"),
        ("skipped", "--load-format"),
    ]


def test_golden_cases_without_their_images_are_counted_as_skipped(heron, tiny_heron, tmp_path):
    folder = shutil.copytree(tiny_heron, tmp_path / "copy", ignore=shutil.ignore_patterns("wide.*"))

    verdict = checked_here(folder, "reference")["reference"]

    assert re.match("2 prompts and answers equal .*; 1 skipped, because their images", verdict.text)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [("os._exit(3)", "exited with status 3"), ("time.sleep(600)", "did not return within 10 s")],
)
def test_the_kit_outlives_a_plugin_that_dies_or_hangs(fault, message, tiny_heron, tmp_path, capsys):
    edit = "images.py", PLAN, f"    import os, time\n    if height == 777: {fault}\n{PLAN}"

    with installed_heron(tmp_path, [edit]), pytest.raises(AssertionError) as failed:
        check_plugin(tiny_heron, checks=["profile", "merge"], step_timeout=10)

    assert re.search(f"mmcore_plan_image: .*{message}.*\n.*a 61x777 image", str(failed.value))
    assert "passed  merge" in capsys.readouterr().out
