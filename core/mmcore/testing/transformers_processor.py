"""Builds transformers' processor for images and text alone, so that it needs no torchvision."""

from __future__ import annotations

import inspect
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, processor_class_from_name

_CLASS_TOKENS = ("class_embedding", "cls_token")


def load_tokenizer(folder: Path) -> Any:
    # As stored: some of transformers' tokenizer classes rebuild it, and split text differently.
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def load_image_processor(folder: Path) -> Any:
    stored, _ = transformers.ImageProcessingMixin.get_image_processor_dict(folder)
    name = str(stored.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    # transformers 5.17 hides classes that only mention torchvision. Their own modules have them.
    hidden: Any = getattr(transformers, f"{name}Pil", None)
    if getattr(hidden, "is_dummy", False):
        return getattr(import_module(hidden.__module__), f"{name}Pil").from_pretrained(folder)
    return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


def load_processor(folder: Path, model: Any, tokenizer: Any) -> Any:
    """With the PIL image processor, and None in place of those for video and audio."""
    stored, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    images, _ = transformers.ImageProcessingMixin.get_image_processor_dict(folder)
    name = stored.get("processor_class") or images.get("processor_class")
    kind = (name and processor_class_from_name(name)) or PROCESSOR_MAPPING[type(model.config)]
    image_processor = load_image_processor(folder)
    if getattr(kind, "is_dummy", False):
        kind = _with_pil_imports(kind.__name__, image_processor)
    accepted = inspect.signature(kind.__init__).parameters
    settings = {
        key: value for key, value in (_implied(model, accepted) | stored).items() if key in accepted
    }
    settings |= dict.fromkeys(kind.get_attributes())
    settings |= {
        "tokenizer": tokenizer,
        "image_processor": image_processor,
        "chat_template": stored.get("chat_template") or tokenizer.chat_template,
    }
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    if "video_processor" in settings and "apply_chat_template" in vars(kind):
        settings["video_processor"] = SimpleNamespace(
            fps=None, num_frames=None
        )  # read for any chat
    return lenient(**settings)


def _with_pil_imports(name: str, image_processor: Any) -> Any:
    """A processor that borrows from torchvision's image processor, given PIL's twin of that."""
    pil = type(image_processor).__module__
    twin = pil.replace("image_processing_pil_", "image_processing_")
    sys.modules[twin] = sys.modules[pil]
    try:
        return getattr(import_module(pil.replace("image_processing_pil_", "processing_")), name)
    finally:
        del sys.modules[twin]


def _implied(model: Any, accepted: Any) -> dict[str, Any]:
    """What the model says of the settings that older checkpoints' processor files lack."""
    configs = (getattr(model.config, "vision_config", None), model.config)
    implied = {
        key: getattr(config, key)
        for config in configs
        for key, parameter in accepted.items()
        if parameter.default is None and hasattr(config, key)
    }
    has_class_token = any(name.endswith(_CLASS_TOKENS) for name, _ in model.named_parameters())
    return implied | {"num_additional_image_tokens": int(has_class_token)}
