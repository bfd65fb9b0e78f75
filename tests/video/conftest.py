import pytest

from mmcore import LLM
from support.serving import serving
from support.videos import CONTEXT, QWEN


@pytest.fixture(scope="module")
def watcher():
    return LLM(str(QWEN), dtype="float32", max_model_len=CONTEXT)


@pytest.fixture(scope="module")
def media_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def video_server(media_folder):
    flags = ["--dtype", "float32", "--max-model-len", str(CONTEXT), "--max-video-seconds", "100"]
    flags += ["--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", media_folder]
    with serving(str(QWEN), *map(str, flags), "--limit-mm-per-prompt", "video=2") as server:
        yield server
