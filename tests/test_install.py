"""The README's ways to install, each in a fresh environment, and its examples. Tests HEAD."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.chats import photo, picture, user
from support.serving import launched

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def run(*command, cwd=None, **env):
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def example(containing):
    [block] = [block for block in BLOCKS if containing in block]
    return block


@pytest.fixture(autouse=True)
def only_what_is_installed(monkeypatch):
    for name in ("PYTHONPATH", "MAKEFLAGS", "ARGS"):  # the last two are those of `make test-all`
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def desk(tmp_path):
    """A folder outside any checkout, with a photo of a cat."""
    photo("chelsea.png").crop((0, 60, 451, 170)).save(tmp_path / "photo.jpg")
    return tmp_path


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def dependencies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture
def environment(dependencies):
    yield dependencies
    installed = re.findall(r"^mmcore[\w-]*", run(dependencies / "pip", "list"), re.MULTILINE)
    run(dependencies / "pip", "uninstall", "--yes", *installed)


def install(environment, *arguments, **env):
    run(
        environment / "pip",
        "install",
        "--no-cache-dir",
        "-c",
        ROOT / "constraints.txt",
        *arguments,
        **env,
    )


def assert_answers_the_examples(server, desk):
    assert server.http.get("/version").json()["backend"] == "cpu"
    for program, code in (("bash", example("curl")), (sys.executable, example("OpenAI("))):
        assert (
            "cat"
            in run(
                program, "-c", code.replace("http://127.0.0.1:8000", server.url), cwd=desk
            ).split("content")[-1]
        )


def test_make_serve_in_a_fresh_clone(clone, desk):
    with launched(["make", "serve", "PORT=0"], cwd=clone, seconds=1200) as server:
        assert_answers_the_examples(server, desk)
    assert "cat" in run(clone / ".venv/bin/python", "-c", example("LLM("), cwd=desk)


def test_wheels_built_through_the_sdist(clone, environment, desk):
    for project in (clone, clone / "plugins/smolvlm"):
        run(sys.executable, "-m", "build", "-o", desk / "dist", project)
    install(environment, "--find-links", desk / "dist", "mmcore>=1", "mmcore-smolvlm")

    with launched([environment / "mmcore", "serve", "--port", "0"], cwd=desk) as server:
        assert_answers_the_examples(server, desk)


def test_a_git_url(clone, environment, desk):
    url = f"git+{clone.as_uri()}"
    install(environment, url, f"{url}#subdirectory=plugins/smolvlm")

    with launched([environment / "mmcore", "serve", "--port", "0"], cwd=desk) as server:
        assert_answers_the_examples(server, desk)


def test_without_a_compiler(clone, environment, desk, text_model):
    install(environment, f"git+{clone.as_uri()}", CC="no-such-compiler", CXX="no-such-compiler")

    with launched([environment / "mmcore", "serve", text_model, "--port", "0"], cwd=desk) as server:
        assert server.http.get("/version").json()["backend"] == "reference"
        assert "install a C++ compiler" in server.log
        assert server.chat([{"role": "user", "content": "fox"}]).is_success


def test_one_family_alone(clone, environment, desk):
    install(environment, clone, clone / "plugins/pixtral")
    pixtral, other = (
        clone / "plugins/pixtral/tests/data/native",
        clone / "plugins/llava_next/tests/data",
    )

    with launched([environment / "mmcore", "serve", pixtral, "--port", "0"], cwd=desk) as server:
        assert (
            server.chat([user(picture(), "What is this?")]).json()["usage"]["completion_tokens"]
            == 8
        )
    refusal = subprocess.run(
        [environment / "mmcore", "serve", other, "--port", "0"], capture_output=True, text=True
    )
    assert (refusal.returncode, "install mmcore-llava-next" in refusal.stderr) == (1, True)


def test_the_library_examples(desk):
    for code in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL
    ):
        assert run(sys.executable, "-c", code, cwd=desk).strip()
