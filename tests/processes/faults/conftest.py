import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import support
from support.chats import greedy
from support.faults import BYSTANDERS, STEP_TIMEOUT
from support.plugins import install_plugin
from support.serving import serving


@pytest.fixture(scope="session")
def faulty_model(vision_model, tmp_path_factory):
    folder = shutil.copytree(Path(vision_model), tmp_path_factory.mktemp("faulty") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "faulty"}))
    return str(folder)


@pytest.fixture(scope="session")
def plugin_folder(tmp_path_factory):
    source = "from support.faulty_plugin import *"
    return install_plugin(tmp_path_factory.mktemp("plugin"), "faulty", source)


@pytest.fixture(scope="session")
def plugin_env(plugin_folder):
    folders = [plugin_folder, str(Path(support.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


@pytest.fixture(scope="session")
def start_faulty(faulty_model, plugin_env, tmp_path_factory):
    @contextmanager
    def start(*flags):
        brake = tmp_path_factory.mktemp("brake") / "on"
        usual = ["--dtype", "float32", "--enforce-eager", "--step-timeout", str(STEP_TIMEOUT)]
        env = {**plugin_env, "FAULT_BRAKE": str(brake)}
        with serving(faulty_model, *usual, *flags, env=env) as server:
            server.brake = brake
            yield server

    return start


@pytest.fixture(scope="package")
def faulty(start_faulty):
    with start_faulty() as server:
        yield server


@pytest.fixture(scope="session")
def undisturbed(llm):
    """Each bystander alone, on the family that has no faults."""
    return [llm.chat(chat, greedy(**fields))[0].outputs[0] for chat, fields in BYSTANDERS]
