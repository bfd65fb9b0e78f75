"""A checkpoint as transformers runs it: in float32, on the CPU, with its PIL image processor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from mmcore.args import EngineArgs
from mmcore.family import Family
from mmcore.testing.engines import Reply
from mmcore.testing.probes import Probe
from mmcore.testing.verdicts import Skipped


class TransformersModel:
    def __init__(self, class_name: str, family: Family, args: EngineArgs, *, chat: bool) -> None:
        if not hasattr(transformers, class_name):
            raise LookupError(f"transformers {transformers.__version__} has no class {class_name}")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        folder, self._marker = family.checkpoint.folder, family.claim.image_marker
        self._chat, self._settings = chat, dict(args.mm_processor_kwargs or {})
        # As stored: some of transformers' tokenizer classes rebuild it, and split text differently.
        self._processor = tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        if self._marker:
            try:
                self._processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
            except ImportError as error:
                lacks = " ".join(str(error).split()).partition(". ")[0]
                raise Skipped(f"transformers cannot load the processor: {lacks}") from None
            self._processor.tokenizer = tokenizer
        self._model = getattr(transformers, class_name).from_pretrained(folder, dtype=torch.float32)

    def inputs(self, probe: Probe) -> Mapping[str, Any]:
        text = "".join(
            part if isinstance(part, str) else self._marker or "" for part in probe.parts
        )
        special = True
        if self._chat:
            parts = [
                {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"}
                for p in probe.parts
            ]
            messages = [{"role": "user", "content": parts if self._marker else text}]
            text = self._processor.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            bos = self._marker and self._processor.tokenizer.bos_token
            special = bool(self._marker) and not (bos and text.startswith(bos))
        images = (
            {"images": [p.draw() for p in probe.pictures], **self._settings}
            if probe.pictures
            else {}
        )
        inputs: Mapping[str, Any] = self._processor(
            text=text, add_special_tokens=special, return_tensors="pt", **images
        )
        return inputs

    def follow(self, inputs: Mapping[str, Any], reply: Reply) -> Reply:
        """Its logprobs for `reply`'s tokens and their alternatives, and its own choice at each."""
        length, rows = inputs["input_ids"].shape[1], []

        def force(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            rows.append(scores[0].float().log_softmax(-1))
            forced = torch.full_like(scores, -torch.inf)
            forced[0, reply.token_ids[input_ids.shape[1] - length]] = 0
            return forced

        # Without the checkpoint's penalties and stop tokens.
        self._model.generation_config = transformers.GenerationConfig(pad_token_id=0)
        self._model.generate(
            **{
                name: value
                for name, value in inputs.items()
                if name != "token_type_ids" or self._marker
            },
            max_new_tokens=len(reply.token_ids),
            eos_token_id=[],
            logits_processor=[force],
        )
        steps = zip(rows, reply.logprobs, strict=True)
        logprobs = [{token: float(row[token]) for token in ours} for row, ours in steps]
        return Reply([int(row.argmax()) for row in rows], logprobs)
