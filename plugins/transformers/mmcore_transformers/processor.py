"""Loads transformers' tokenizer and processor, without the parts for video and audio."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import transformers
from transformers.models.auto import processing_auto

# Some releases hide this class behind torchvision in the top-level package.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from mmcore.plugin import Checkpoint
from mmcore_transformers.refusals import refusal

_NAMING_FILES = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
_UNUSED_PARTS = ("video_processor", "audio_processor", "feature_extractor")


class _Absent(dict[str, Any]):
    """Stands for a part that no request uses, and that may need other libraries."""

    model_input_names: tuple[str, ...] = ()


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """As stored, like the core's: some of transformers' classes rebuild it, and split otherwise."""
    stored = checkpoint.has("tokenizer.json")
    loader = transformers.PreTrainedTokenizerFast if stored else transformers.AutoTokenizer
    return loader.from_pretrained(checkpoint.folder, trust_remote_code=False)


def load_processor(checkpoint: Checkpoint, tokenizer: Any) -> Any:
    names = [checkpoint.read_json(file).get("processor_class") for file in _NAMING_FILES]
    names.append(processing_auto.PROCESSOR_MAPPING_NAMES.get(checkpoint.config["model_type"]))
    known = (processing_auto.processor_class_from_name(name) for name in names if name)
    if (base := next(filter(None, known), None)) is None:
        raise refusal("it names no processor that transformers has")
    if not checkpoint.image_config:
        raise refusal(
            "it has no preprocessor_config.json", "Add the one that was published with the model."
        )
    # PIL wherever there is the choice, so that answers do not depend on what else is installed.
    pixels = AutoImageProcessor.from_pretrained(
        checkpoint.folder, backend="pil", trust_remote_code=False
    )
    if getattr(base, "is_dummy", False):
        base = _without_torchvision(base.__name__, type(pixels).__module__)
    wanted = base.get_attributes()
    parts = {name: _Absent() for name in wanted if name in _UNUSED_PARTS}
    parts |= {"tokenizer": tokenizer, "image_processor": pixels}
    methods: dict[str, Any] = {"check_argument_for_proper_class": lambda *_: None}
    if parts.keys() >= set(wanted):  # some releases load every part anew, even one that is given
        methods["_get_arguments_from_pretrained"] = lambda *_, **__: [parts[n] for n in wanted]
    lenient: Any = type(base.__name__, (base,), methods)
    return lenient.from_pretrained(checkpoint.folder, trust_remote_code=False, **parts)


def _without_torchvision(name: str, pil_module: str) -> Any:
    """Some processors import a helper from torchvision's image processor, which PIL's has too."""
    other = pil_module.replace("_pil_", "_")
    if other == pil_module:
        raise refusal("its processor needs torchvision", "Install torchvision.")
    sys.modules[other] = sys.modules[pil_module]
    try:
        return getattr(import_module(other.replace("image_processing_", "processing_")), name)
    finally:
        del sys.modules[other]
