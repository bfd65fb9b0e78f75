"""Generated checkpoints, each with what transformers answers on it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from gpu_check import rounding
from mmcore.testing import TransformersReference, message, random_image
from support.checkpoints import write_vision_model

TEXT_CHATS = {"text": [message("user", "fox?")], "long": [message("user", "the lazy dog " * 40)]}
CHATS = TEXT_CHATS | {
    "one image": [message("user", random_image(1), "what is in this picture?")],
    "two images": [message("user", random_image(2), "or", random_image(3, (50, 130)))],
}


@dataclass
class Model:
    folder: Path
    chats: dict[str, list]
    tokens: int = 12

    @cached_property
    def reference(self) -> TransformersReference:
        return TransformersReference(self.folder)

    @cached_property
    def cases(self) -> list[rounding.Case]:
        return [self.reference.case(name, chat, self.tokens) for name, chat in self.chats.items()]

    def rounding_in(self, dtype: str) -> rounding.Rounding | None:
        if dtype == "float32":
            return None
        return rounding.of_transformers(self.folder, self.cases, self.reference)


def smolvlm(folder: Path) -> Model:
    return Model(Path(write_vision_model(folder)), CHATS)


def losslessly_quantisable(folder: Path, quantization: str) -> Model:
    """Its weights are ones that the scheme stores exactly, so transformers' answers hold for it."""
    file = Path(write_vision_model(folder), "model.safetensors")
    tensors = load_file(file)
    for name, weight in tensors.items():
        if "text_model.layers" in name and weight.dim() == 2:
            tensors[name] = _on_a_grid(weight, -8 if quantization == "int4" else 127)
        elif name.startswith("lm_head"):  # which has 8 bits under int4 too
            tensors[name] = _on_a_grid(weight, 127)
    save_file(tensors, file, {"format": "pt"})
    return Model(folder, CHATS)


def _on_a_grid(weight: torch.Tensor, extreme: int) -> torch.Tensor:
    """Multiples of a power of two. In any 16 of a row, the largest is `extreme` times that."""
    most = abs(extreme)
    steps = 2 ** (weight.std() * 2 / most).log2().round()
    steps = steps * 2.0 ** -(torch.arange(len(weight)) % 2)[:, None]  # so that rows' scales differ
    codes = (weight / steps).round().clamp(1 - most, most - 1)
    codes[:, ::16] = extreme
    return codes * steps
