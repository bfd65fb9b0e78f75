"""Which package serves a checkpoint that no installed plugin claims."""

from __future__ import annotations

from mmcore.checkpoint.files import Checkpoint

_BY_MODEL_TYPE = {
    "idefics3": "mmcore-smolvlm",
    "smolvlm": "mmcore-smolvlm",
    "llava_next": "mmcore-llava-next",
    "mllama": "mmcore-mllama",
    "phi3_v": "mmcore-phi3v",
    "pixtral": "mmcore-pixtral",
    "qwen3_vl": "mmcore-qwen3-vl",
}
_BY_NATIVE_SECTION = {"vision_encoder": "mmcore-pixtral"}  # of params.json


def package_for(checkpoint: Checkpoint) -> str | None:
    config, native = checkpoint.config, checkpoint.read_json("params.json")
    model_type = config.get("model_type")
    if model_type == "llava":  # a wrapper, which the tower tells apart
        model_type = (config.get("vision_config") or {}).get("model_type")
    found = [_BY_MODEL_TYPE.get(str(model_type)), *map(_BY_NATIVE_SECTION.get, native)]
    return next(filter(None, found), None)
