"""Copies of the scaffold, edited and installed for one test."""

import sys
from contextlib import contextmanager
from importlib import import_module

import pytest

from mmcore import EngineArgs
from mmcore.scaffold import Names, write_plugin
from mmcore.testing.child_main import verdicts
from mmcore.testing.harness import Harness
from mmcore.testing.verdicts import CHECKS, HookTracker

HERON = Names.of("heron")
# Those that neither sweep thousands of sizes nor start other processes.
QUICK_CHECKS = [check for check in CHECKS if check not in ("rows", "profile", "sharded")]


def replace_once(file, old, new):
    text = file.read_text()
    assert text.count(old) == 1, f"{file.name} has {text.count(old)} of {old!r}"
    file.write_text(text.replace(old, new))


@contextmanager
def installed_heron(parent, edits=()):
    """Each edit is a file of the package, some of its text, and what to put there."""
    folder = parent / HERON.distribution
    write_plugin(HERON, folder)
    for file, old, new in edits:
        replace_once(folder / HERON.package / file, old, new)
    with installed(folder):
        yield folder


@contextmanager
def installed(folder):
    """Gives the heron plugin in `folder` an entry point."""
    metadata = folder / f"{HERON.package}-0.1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {HERON.distribution}\nVersion: 0.1.0\n")
    (metadata / "entry_points.txt").write_text(f"[mmcore]\nheron = {HERON.package}.hooks\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.startswith(HERON.package)]:
                del sys.modules[name]


def checked_here(model, *checks, **settings):
    """The verdicts by name, without the cost of a child process."""
    harness = Harness(EngineArgs(model=model, **settings), HookTracker(lambda attempt: None))
    return {verdict.check: verdict for verdict in verdicts(harness, checks)}


@pytest.fixture(scope="session")
def tiny_heron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heron")
    with installed_heron(folder):
        return str(import_module("mmcore_heron.tiny").write(folder / "tiny"))


@pytest.fixture
def heron(tmp_path, tiny_heron):
    with installed_heron(tmp_path) as folder:
        yield folder
