"""A checkpoint as transformers runs it: in float32, on the CPU, with its PIL image processor."""

from __future__ import annotations

import base64
import inspect
import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from mmcore.checkpoint.files import Checkpoint
from mmcore.checkpoint.quantised.config import published_format
from mmcore.testing.golden_chats import Chat, standard_chats, story, words_for
from mmcore.testing.goldens import image_parts
from mmcore.testing.lengths import lengths_in
from mmcore.testing.requests import random_image

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_LONG, _MOST_LONG = 120, 4096  # tokens of a golden file's long text
_IMAGE_SIZES = {"small": (40, 30), "tall": (50, 130), "wide": (150, 60)}
_PLACEHOLDERS = re.compile(r"(image|video|audio)_token_(id|index)|\w+_indicator_token_ids")


class TransformersReference:
    """Makes golden cases with transformers. It needs no torchvision, and runs no remote code.

    `class_name` is by default the config's first architecture, and `mm_processor_kwargs` go to the
    processor with every image. Each token is a whole pass, so nothing rests on a cache. A
    quantised checkpoint is run on the floats that mmcore reads from it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        class_name: str | None = None,
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        import torch
        import transformers

        from mmcore.testing.dequantised import load_dequantised

        self._folder, self._settings = Path(model), dict(mm_processor_kwargs or {})
        self._config = json.loads((self._folder / "config.json").read_bytes())
        name = class_name or next(iter(self._config.get("architectures") or ()), None)
        if name is None:
            raise LookupError(f"The config of {model} names no architecture. Give class_name.")
        if not hasattr(transformers, name):
            raise LookupError(f"transformers {transformers.__version__} has no class {name}")
        self._version = transformers.__version__
        self.model: Any
        model_class, checkpoint = getattr(transformers, name), Checkpoint(str(model), self._folder)
        options = {"dtype": torch.float32, "output_loading_info": True}
        if published_format(checkpoint):
            self.model, loaded = load_dequantised(model_class, checkpoint, **options)
        else:
            self.model, loaded = model_class.from_pretrained(self._folder, **options)
        if missing := sorted(loaded["missing_keys"]):  # it would answer with random weights
            raise LookupError(f"transformers' {name} finds no {missing[0]} in the checkpoint")

    @cached_property
    def processor(self) -> Any:
        """transformers' processor, or its tokenizer if the model takes no images."""
        from mmcore.testing.transformers_processor import load_processor, load_tokenizer

        tokenizer = load_tokenizer(self._folder)
        if not self._takes_images:
            return tokenizer
        return load_processor(self._folder, self.model, tokenizer)

    @cached_property
    def video_processor(self) -> Any:
        """transformers' processor of videos."""
        from mmcore.testing.transformers_video import load_video_processor

        return load_video_processor(self._folder, self.processor)

    @property
    def _takes_images(self) -> bool:
        return self.model.config.get_text_config() is not self.model.config

    @property
    def _tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    def _accepts(self, name: str) -> bool:
        return name in inspect.signature(self.model.forward).parameters

    def inputs(
        self, prompt: str | Chat, images: Sequence[Image.Image] = (), **settings: Any
    ) -> dict[str, Any]:
        """The model's inputs for a chat, or for a raw prompt and the `images` that it marks.

        `settings` go over `mm_processor_kwargs`. A chat's videos are parts from `random_video`.
        """
        text = prompt
        videos: list[Mapping[str, Any]] = []
        if not isinstance(text, str):
            messages, images, videos = _split(text, as_parts=self._takes_images)
            text = self.processor.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        # A processor adds BOS where a chat template has not; a tokenizer only to a raw prompt.
        bos, special = self._tokenizer.bos_token, isinstance(prompt, str)
        if self._takes_images:
            special = not (bos and text.startswith(bos))
        # Not as one sample's list, which some processors tile differently from images alone.
        given = {"images": list(images), **self._settings, **settings} if images else {}
        if videos:
            given |= self._video_arguments(text, videos, self._settings | settings)
        if given and self._accepts("mm_token_type_ids"):
            given["return_mm_token_type_ids"] = True
        inputs = dict(
            self.processor(text=text, add_special_tokens=special, return_tensors="pt", **given)
        )
        if not self._takes_images:
            inputs.pop("token_type_ids", None)
        inputs.pop("video_metadata", None)
        if videos and images and "pixel_values" in self.video_processor.model_input_names:
            assert not isinstance(prompt, str)
            inputs |= self._pixels_in_order(prompt, settings)
        return inputs

    def _video_arguments(
        self, text: str, parts: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]
    ) -> dict[str, Any]:
        from mmcore.testing.transformers_video import RATES, as_asked

        if getattr(self.processor, "video_token", "") not in text:
            raise LookupError("the chat template has no place for a video")
        own, *others = ({k: part[k] for k in part.keys() - {"type", "video"}} for part in parts)
        if any(other != own for other in others):
            raise ValueError("transformers takes the same settings for all of a prompt's videos.")
        videos, metadata = zip(*(part["video"] for part in parts), strict=True)
        numbered = [
            {"frames_indices": [*range(one["total_num_frames"])], **one} for one in metadata
        ]
        asked = {**settings, **own}
        self.processor.video_processor = as_asked(self.video_processor, asked)
        rest = {key: value for key, value in asked.items() if key not in RATES}
        return {**rest, "videos": [*videos], "video_metadata": numbered}

    def _pixels_in_order(self, chat: Chat, settings: Mapping[str, Any]) -> dict[str, Tensor]:
        """A processor that gives frames under its images' names keeps only one or the other."""
        import torch

        lists = (message["content"] for message in chat if isinstance(message["content"], list))
        parts = [part for content in lists for part in content if part["type"] != "text"]
        each = [self.inputs([{"role": "user", "content": [part]}], **settings) for part in parts]
        names = self.video_processor.model_input_names
        return {name: torch.cat([inputs[name] for inputs in each], 1) for name in names}

    def image_inputs(self, images: Sequence[Image.Image], **settings: Any) -> dict[str, Any]:
        """What the image processor alone gives."""
        from mmcore.testing.transformers_processor import load_image_processor

        processor = load_image_processor(self._folder)
        return dict(processor(list(images), **self._settings | settings, return_tensors="pt"))

    def logprobs(
        self,
        inputs: Mapping[str, Any],
        answer: Sequence[int] = (),
        positions: Sequence[int] | None = None,
    ) -> Tensor:
        """In one pass, a row of logprobs after the prompt, and one after each token of `answer`.

        `positions` asks for the rows after those tokens instead, counted from the prompt's first.
        """
        import torch

        added, grown = len(answer), dict(inputs)
        for key, value in inputs.items():
            if key == "input_ids":
                grown[key] = torch.cat([value, value.new_tensor([answer])], 1)
            elif key.endswith("token_type_ids"):
                grown[key] = torch.cat([value, value.new_zeros(1, added)], 1)
            elif key in ("attention_mask", "cross_attention_mask"):
                grown[key] = torch.cat([value, *[value[:, -1:]] * added], 1)
        for module in self.model.modules():
            if hasattr(module, "rope_deltas"):  # kept from the last prompt that had an image
                module.rope_deltas = None
        length = grown["input_ids"].shape[1]
        kept = torch.tensor(positions or range(length - 1 - added, length))
        if self._accepts("logits_to_keep"):
            grown["logits_to_keep"], kept = kept, torch.arange(len(kept))
        with torch.inference_mode():
            logits: Tensor = self.model(**grown, use_cache=False).logits
        return logits[0, kept].float().log_softmax(-1)

    def is_placeholder(self, token: int) -> bool:
        """Whether a whole pass would take this token of an answer for a part of an image."""
        stated = (v for key, v in vars(self.model.config).items() if _PLACEHOLDERS.fullmatch(key))
        return any(
            token in ids if isinstance(ids, list | tuple) else token == ids for ids in stated
        )

    def case(self, name: str, messages: Chat, tokens: int = 12) -> dict[str, Any]:
        """A golden case: the greedy answer, ignoring end-of-sequence. A placeholder ends it."""
        inputs, rows = self.inputs(messages), []
        answer: list[int] = []
        while len(answer) < tokens and not (answer and self.is_placeholder(answer[-1])):
            rows.append(self.logprobs(inputs, answer)[-1])
            answer.append(int(rows[-1].argmax()))
        return {
            "name": name,
            "messages": messages,
            "prompt_token_count": inputs["input_ids"].shape[1],
            "prompt_token_ids": inputs["input_ids"][0].tolist(),
            "output_token_ids": answer,
            "output_logprobs": [round(float(row.max()), 6) for row in rows],
            "min_top2_margin": round(min(float(-row.topk(2).values.diff()) for row in rows), 4),
            "reference": f"transformers {self._version}; PIL resize; float32",
        }

    def write_golden(
        self,
        images: str | os.PathLike[str] | None = None,
        *,
        chats: Mapping[str, Chat] | None = None,
        tokens: int = 12,
    ) -> Path:
        """Write golden.json into the checkpoint's folder, and return its path.

        The cases are text, each PNG file of the folder `images`, two images, two turns, and a text
        longer than every length in the config, with an image and without. `chats` adds cases by
        name, and their images may be names of files in `images`. That folder is by default `images`
        in the checkpoint's, and three small files are written there if it has none.
        """
        folder = Path(images) if images else self._folder / "images"
        if self._takes_images and not any(folder.glob("*.png")):
            folder.mkdir(parents=True, exist_ok=True)
            for seed, (name, size) in enumerate(_IMAGE_SIZES.items()):
                random_image(seed, size).quantize(32).save(folder / f"{name}.png")
        names = sorted(file.name for file in folder.glob("*.png")) if self._takes_images else []
        lines = []
        for name, chat in {**standard_chats(names, self._long_text()), **(chats or {})}.items():
            located = json.loads(json.dumps(chat))
            for image in (part["image_url"] for part in image_parts(located)):
                if not image["url"].startswith("data:"):
                    image["url"] = str(folder / image["url"])
            case = self.case(name, located, tokens) | {"messages": chat}
            runs = [(token, len(list(run))) for token, run in groupby(case["prompt_token_ids"])]
            case["prompt_token_ids"] = [run if run[1] > 1 else run[0] for run in runs]
            lines.append(json.dumps(case))
        (file := self._folder / "golden.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
        return file

    def _long_text(self) -> str:
        config = self.model.config
        room = getattr(config.get_text_config(), "max_position_embeddings", 2 * _MOST_LONG) // 2
        found = [one.tokens * 3 // 2 for one in lengths_in(self._config, config.to_dict())]
        wanted = max([_LEAST_LONG, *(one for one in found if one <= min(room, _MOST_LONG))])
        return story(words_for(wanted, lambda text: len(self._tokenizer.encode(text))))


def _split(
    messages: Chat, *, as_parts: bool
) -> tuple[Chat, list[Image.Image], list[Mapping[str, Any]]]:
    """The chat as transformers' templates take it, its images, and its videos' parts."""
    written, images, videos = [], [], []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            videos += [part for part in content if part["type"] == "video"]
            images += [_image(part) for part in content if part["type"] not in ("text", "video")]
            content = [_bare(part) for part in content]
            if not as_parts:
                content = "\n".join(part["text"] for part in content)
        elif as_parts and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        written.append({**message, "content": content})
    return written, images, videos


def _bare(part: Mapping[str, Any]) -> Mapping[str, Any]:
    if part["type"] == "text":
        return part
    return {"type": "video" if part["type"] == "video" else "image"}


def _image(part: Mapping[str, Any]) -> Image.Image:
    if part["type"] == "image_pil":
        image: Image.Image = part["image_pil"]
        return image.convert("RGB")
    url = part["image_url"]["url"]
    file = io.BytesIO(base64.b64decode(url.partition(",")[2])) if url.startswith("data:") else url
    with Image.open(file) as opened:
        return opened.convert("RGB")
