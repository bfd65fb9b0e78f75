"""Which package serves a checkpoint that no installed plugin claims."""

from __future__ import annotations

from mmcore.checkpoint.files import Checkpoint

_BY_MODEL_TYPE = {
    "idefics3": "mmcore-smolvlm",
    "smolvlm": "mmcore-smolvlm",
}


def package_for(checkpoint: Checkpoint) -> str | None:
    return _BY_MODEL_TYPE.get(str(checkpoint.config.get("model_type")))
