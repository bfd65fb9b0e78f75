"""Commands from model cards and recipes start, or name the feature that they lack."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.chats import picture, user
from support.serving import launched

LINES = Path(__file__).with_name("published_commands.txt").read_text().splitlines()
COMMANDS = [shlex.split(line)[2:] for line in LINES if line.startswith("vllm serve")]
PLUGINS = Path(__file__).parents[2] / "plugins"
# From the start of a model's name to the tiny checkpoint of its family. Others get Qwen3-VL's.
TINY = {
    "google/gemma-4": "gemma4/tests/data/dense",
    "mistralai/": "pixtral/tests/data/native",
    "microsoft/Phi-3.5": "phi3v/tests/data/tiny",
    "meta-llama/Llama-3.2": "mllama/tests/data/tiny",
}
# From a word of a command to what its refusal must name.
REFUSED_AS_FLAGS = {
    "--logits_processors": "custom logits processors are not run",
}
REFUSED_BY_THE_MODEL = {
    "modelopt": "is not quantised",  # unlike the real checkpoint, the tiny one holds floats
    "1000000": "supports at most 786432 tokens",  # YaRN triples 262,144
}
each_command = pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])


def refusal(words, refusals):
    return next((refusals[word] for word in words if word in refusals), None)


def test_there_are_thirty_and_three_ask_for_what_is_missing():
    refusals = REFUSED_AS_FLAGS | REFUSED_BY_THE_MODEL

    assert len({*map(tuple, COMMANDS)}) == 30
    assert sum(refusal(words, refusals) is not None for words in COMMANDS) == 3


@each_command
def test_a_published_command_parses(parsed, words):
    result = parsed(*words)

    if why := refusal(words, REFUSED_AS_FLAGS):
        assert why in result.error
    else:
        assert result.engine and result.engine.model == words[0], result.error


def tiny_checkpoint(model, folder):
    family = next((path for start, path in TINY.items() if model.startswith(start)), None)
    shutil.copytree(PLUGINS / (family or "qwen3_vl/tests/data/tiny"), folder)
    if not family or family.startswith("gemma4"):
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["max_position_embeddings"] = 262_144  # as the real one has
        (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.slow
@each_command
def test_a_published_command_starts_on_a_tiny_checkpoint(parsed, words, tmp_path):
    # The folder has the model's name, so that the command's words stay as they are.
    folder = tiny_checkpoint(words[0], tmp_path / words[0])
    # Later flags win. They keep the server on this machine, and within two processes.
    here = ["--host", "127.0.0.1", "--port", "0"]
    if engine := parsed(*words).engine:
        here += ["-tp", str(min(engine.tensor_parallel_size, 2))]
        here += ["-dp", str(min(engine.data_parallel_size, 2))]
        if engine.chat_template:  # a file of vLLM's repository
            (tmp_path / engine.chat_template).parent.mkdir()
            shutil.copy(folder / "chat_template.jinja", tmp_path / engine.chat_template)
    command = [sys.executable, "-m", "mmcore", "serve", *words, *here]

    if why := refusal(words, REFUSED_AS_FLAGS | REFUSED_BY_THE_MODEL):
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert run.returncode == 1 and why in run.stderr and "Traceback" not in run.stderr
        return
    with launched(command, cwd=tmp_path, seconds=600) as server:
        reply = server.chat([user(picture(), "What is this?")])

        assert reply.status_code == 200, reply.text
        assert reply.json()["usage"]["completion_tokens"] == 8
        assert [server.log.count(line) for line in engine.notices()] == [1] * len(engine.notices())
