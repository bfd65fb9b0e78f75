"""A quantised model and two adapters for it, with what transformers answers."""

from mmcore.testing import TransformersReference
from support.adapters import expected_cases, write_adapter
from support.chats import picture, user
from support.checkpoints import write_vision_model
from support.quantisers import write_quantised

# In turn, so that the parts of a fused projection differ. None leaves a layer as floats.
_MIXED = ["awq", "fp8_by_block", "gptq_desc_act", None, "nvfp4", "nf4", "w4a16", "w8a8"]


def quantised_model_and_cases(scratch):
    """Text and an image: for the base, an adapter of the decoder, and one of the tower too."""
    (original := scratch / "original").mkdir()
    packed, floats = write_quantised(write_vision_model(original), scratch, _MIXED)
    reference = TransformersReference(floats)
    adapters = [
        None,
        write_adapter(reference.model, scratch / "text", 1, r".*text.*(q|v|o|up|down)_proj"),
        write_adapter(reference.model, scratch / "whole", 2, rank=3),
    ]
    chats = [[user("fox?")], [user(picture(1, (70, 40)), "fox?")]]
    return str(packed), expected_cases(reference, adapters, chats)
