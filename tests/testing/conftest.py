from importlib import import_module

import pytest

from support.scaffolded import installed_heron


@pytest.fixture(scope="session")
def tiny_heron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heron")
    with installed_heron(folder):
        return str(import_module("mmcore_heron.tiny").write(folder / "tiny"))


@pytest.fixture
def heron(tmp_path, tiny_heron):
    with installed_heron(tmp_path) as folder:
        yield folder
