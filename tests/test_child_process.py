import socket
import sys

import pytest

from mmcore.child_process import Process


@pytest.mark.skipif(sys.version_info < (3, 11), reason="PYTHONSAFEPATH is newer")
def test_a_file_in_the_working_folder_does_not_shadow_a_module(tmp_path, monkeypatch):
    (tmp_path / "colorsys.py").write_text("raise SystemExit(3)")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.chdir(tmp_path)

    with socket.socket() as unused:
        assert Process("colorsys", unused).kill(grace=30) == 0
