"""Opens a checkpoint's weights outside an engine, and gives quantised ones to transformers."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from mmcore.checkpoint.files import Checkpoint
from mmcore.checkpoint.quantization import choose_quantization
from mmcore.checkpoint.sources import open_tensors
from mmcore.layers import Weights
from mmcore_kernels.reference import ReferenceKernels


def open_weights(checkpoint: Checkpoint, weights_file: str | None = None) -> Weights:
    """On the CPU and in float32."""
    tensors, kernels = open_tensors(checkpoint, weights_file), ReferenceKernels(torch.device("cpu"))
    quantization = choose_quantization(checkpoint, None)
    return Weights(tensors, kernels, torch.float32, _quantization=quantization)


def load_dequantised(model_class: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    """`from_pretrained`, which itself needs each format's library and may quantise activations."""
    config = model_class.config_class.from_pretrained(checkpoint.folder)
    for holder in (config, config.get_text_config()):
        with suppress(AttributeError):
            del holder.quantization_config
    weights = open_weights(checkpoint)
    tensors = {name: weights.read_any(name, own) for name, own in (weights.shapes() or {}).items()}
    return model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
