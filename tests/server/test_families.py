"""The families' goldens, and their largest images, through the server. Mllama has its own file."""

import pytest

from mmcore.testing import read_golden
from support.chats import picture, user
from support.families import assert_goldens_pass
from support.gpu_goldens import PLUGINS, STORED
from support.serving import serving

CHUNKED = ["--max-num-batched-tokens", "64"]


def assert_served_goldens_pass(family, *flags):
    folder = (PLUGINS / STORED[family]).parent
    cases = [case for file in sorted(folder.glob("golden*.json")) for case in read_golden(file)]
    with serving(str(folder), "--dtype", "float32", *flags) as server:
        assert_goldens_pass(server, cases)
        assert server.http.get("/version").json()["graphs"]["decode"] == "captured"


@pytest.mark.parametrize("flags", [[], CHUNKED], ids=["whole", "chunked"])
@pytest.mark.parametrize("family", ["llava_next", "phi3v", "pixtral", "pixtral_native"])
def test_goldens_pass_with_the_decode_step_captured(family, flags):
    assert_served_goldens_pass(family, *flags)


@pytest.mark.slow
def test_goldens_with_positions_on_three_axes_pass():
    assert_served_goldens_pass("qwen3_vl")


@pytest.mark.parametrize(
    "context", [*(pytest.param(n, marks=pytest.mark.slow) for n in (128000, 75552, 32768)), 4096]
)
def test_a_full_size_image_is_answered_whenever_it_fits(context):
    flags = ["--limit_mm_per_prompt", "image=4", "--max-num-batched-tokens", "512"]
    flags += ["--tokenizer-mode", "mistral", "--max-model-len", str(context)]
    with serving(str(PLUGINS / "pixtral/tests/data/native"), *flags) as server:
        full = server.chat([user(picture(size=(1024, 1024)))])
        if context == 4096:
            assert full.status_code == 400 and "4160 of them from images" in full.text
            assert server.chat([user(picture(size=(1024, 960)))]).is_success
        else:
            assert full.json()["usage"]["prompt_tokens"] == 4160 + 3
