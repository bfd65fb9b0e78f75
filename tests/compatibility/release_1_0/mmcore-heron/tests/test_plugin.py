"""Install the plugin first: mmcore finds it through its entry point."""

import pytest
from mmcore import LLM, SamplingParams
from mmcore.testing import check_plugin
from PIL import Image

from mmcore_heron import tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def llm(checkpoint):
    return LLM(checkpoint)


def test_the_plugin_keeps_the_contract(checkpoint):
    results = check_plugin(checkpoint)

    assert results["reference"] == "passed"  # not skipped


@pytest.mark.parametrize(
    ("size", "detail", "tokens"),
    [((32, 32), "auto", 16), ((33, 32), "auto", 32), ((900, 900), "low", 16)],
)
def test_an_image_takes_16_tokens_for_each_tile(llm, size, detail, tokens):
    image = {"type": "image_pil", "image_pil": Image.new("RGB", size), "detail": detail}

    [result] = llm.chat([{"role": "user", "content": [image]}], SamplingParams(max_tokens=1))

    assert result.prompt_token_ids.count(tiny.SPECIALS.index(tiny.MARKER)) == tokens
