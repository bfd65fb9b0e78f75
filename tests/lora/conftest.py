from types import SimpleNamespace

import pytest
from torch import nn

from mmcore import LLM
from mmcore.testing import TransformersReference
from support.adapters import expected_cases, write_adapter
from support.chats import picture, user

CHATS = [
    [user("the quick brown fox jumps over the lazy dog " * 5)],
    [user(picture(1, (70, 40)), "what is in this picture?")],
]


@pytest.fixture(scope="package")
def reference(vision_model):
    return TransformersReference(vision_model)


@pytest.fixture(scope="package")
def adapters(reference, vision_model, tmp_path_factory):
    """`text` changes some of the decoder's projections, and `whole` all that can be changed."""
    folder, model = tmp_path_factory.mktemp("adapters"), reference.model
    patterns = {"rank_pattern": {"down_proj": 2, "1.self_attn.v_proj": 16}}
    patterns |= {"alpha_pattern": {"o_proj": 3}, "base_model_name_or_path": vision_model}
    return SimpleNamespace(
        text=write_adapter(model, folder / "text", 1, r".*text.*(q|v|o|up|down)_proj", **patterns),
        whole=write_adapter(
            model,
            folder / "whole",
            2,
            "(?!.*position).*",
            rank=3,
            kinds=(nn.Linear, nn.Embedding, nn.Conv2d),
            use_rslora=True,
            base_model_name_or_path=vision_model,
        ),
    )


@pytest.fixture(scope="package")
def cases(reference, adapters):
    """Text and then an image: for the base, for `text` and for `whole`."""
    return expected_cases(reference, [None, adapters.text, adapters.whole], CHATS)


@pytest.fixture(scope="package")
def lora_llm(vision_model):
    return LLM(vision_model, dtype="float32", enable_lora=True, max_num_seqs=8)
