"""A checkpoint as transformers runs it: in float32, on the CPU, with its PIL image processor."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from mmcore.args import EngineArgs
from mmcore.family import Family
from mmcore.testing.engines import Reply
from mmcore.testing.probes import Probe


class TransformersModel:
    def __init__(self, class_name: str, family: Family, args: EngineArgs, *, chat: bool) -> None:
        if not hasattr(transformers, class_name):
            raise LookupError(f"transformers {transformers.__version__} has no class {class_name}")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        folder, self._marker = family.checkpoint.folder, family.claim.image_marker or ""
        self._chat, self._settings = chat, dict(args.mm_processor_kwargs or {})
        # As stored: some of transformers' tokenizer classes rebuild it, and split text differently.
        self._tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self._processor: Any = self._tokenizer
        self.makes_prompts = True
        if self._marker:
            try:
                self._processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
                self._processor.tokenizer = self._tokenizer
            except (ImportError, OSError):  # some need torchvision, or files for video
                images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
                self._processor, self.makes_prompts = images, False
        self._model = getattr(transformers, class_name).from_pretrained(folder, dtype=torch.float32)
        # Without the checkpoint's penalties and stop tokens.
        self._model.generation_config = transformers.GenerationConfig(pad_token_id=0)

    def inputs(self, probe: Probe, our_prompt: Sequence[int]) -> dict[str, Any]:
        images = [picture.draw() for picture in probe.pictures]
        given = {"images": images, **self._settings} if images else {}
        if not self.makes_prompts:
            inputs = dict(self._processor(**given, return_tensors="pt") if images else {})
            ids = inputs["input_ids"] = torch.tensor([our_prompt])
            if "mm_token_type_ids" in inspect.signature(self._model.forward).parameters:
                inputs["mm_token_type_ids"] = (ids == self._model.config.image_token_id).long()
            return {**inputs, "attention_mask": torch.ones_like(ids)}
        text, bos = self._text(probe), self._tokenizer.bos_token
        # A processor adds BOS where a chat template has not; a tokenizer only to a raw prompt.
        special = not (bos and text.startswith(bos)) if self._marker else not self._chat
        inputs = dict(
            self._processor(text=text, add_special_tokens=special, return_tensors="pt", **given)
        )
        if not self._marker:
            inputs.pop("token_type_ids", None)
        return inputs

    def _text(self, probe: Probe) -> str:
        text = "".join(part if isinstance(part, str) else self._marker for part in probe.parts)
        if self._chat:
            parts = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in probe.parts
            ]
            messages = [{"role": "user", "content": parts if self._marker else text}]
            text = self._processor.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        return text

    def follow(self, inputs: dict[str, Any], reply: Reply) -> Reply:
        """Its logprobs for `reply`'s tokens and their alternatives, and its own choice at each."""
        rows: list[Tensor] = []

        def force(input_ids: Tensor, scores: Tensor) -> Tensor:
            forced = torch.full_like(scores, -torch.inf)
            forced[0, reply.token_ids[len(rows)]] = 0
            rows.append(scores[0].float().log_softmax(-1))
            return forced

        self._model.generate(
            **inputs, max_new_tokens=len(reply.token_ids), eos_token_id=[], logits_processor=[force]
        )
        steps = zip(rows, reply.logprobs, strict=True)
        logprobs = [{token: float(row[token]) for token in ours} for row, ours in steps]
        return Reply([int(row.argmax()) for row in rows], logprobs)
