"""Measures what bfloat16, int8 and int4 cost in accuracy, on real weights and varied images.

transformers in float32 answers greedily, and every rival scores those tokens. One rival is the same
model with its decoder's layers rounded to llama.cpp's Q4_0, through the `gguf` package.
"""

from __future__ import annotations

import argparse
import gc
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import gguf
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor

from mmcore import LLM, SamplingParams
from mmcore_kernels import select_kernels
from race import STORY

TOKENS = 48
DESCRIBE, TRANSCRIBE = "Describe this image in detail.", "Transcribe all the text."
# scikit-image's, all in the public domain or CC0.
PICTURES = """astronaut.png brick.png camera.png cell.png chelsea.png chessboard_RGB.png coffee.png
clock_motion.png coins.png color.png horse.png hubble_deep_field.jpg ihc.png motorcycle_left.png
retina.jpg rocket.jpg""".split()  # noqa: SIM905
OURS = {"mmcore, bfloat16": None, "mmcore, int8": "int8", "mmcore, int4": "int4"}
ROUNDED, Q4_0 = "transformers, bfloat16", "transformers, Q4_0 layers"

Errors = list[float]  # the mean for each image


@dataclass(frozen=True)
class Case:
    name: str
    image: Image.Image
    inputs: dict[str, Tensor]  # the prompt and the answer
    embeddings: Tensor  # of those, as the decoder gets them in float32
    logprobs: Tensor

    def error(self, logprobs: Tensor) -> float:
        return float((logprobs - self.logprobs).abs().mean())


def picture(name: str) -> Image.Image:
    with (files("skimage") / "data" / name).open("rb") as file:
        return Image.fromarray(np.asarray(Image.open(file).convert("RGB")))  # without its profile


def printed(lines: Sequence[str], paper: str, ink: str) -> Image.Image:
    page = Image.new("RGB", (640, 480), paper)
    ImageDraw.Draw(page).multiline_text((15, 15), "\n".join(lines), ink, ImageFont.load_default(28))
    return page


def questions() -> Iterator[tuple[str, Image.Image, str]]:
    for name in PICTURES:
        yield name, picture(name), DESCRIBE
    for name in ("astronaut.png", "coffee.png", "rocket.jpg"):
        whole = picture(name)
        top = whole.height // 3
        yield f"a strip of {name}", whole.crop((0, top, whole.width, top + 90)), DESCRIBE
    yield "a column of chelsea.png", picture("chelsea.png").crop((150, 0, 230, 300)), DESCRIBE
    for name in ("page.png", "text.png"):
        yield name, picture(name), TRANSCRIBE
    prices = [f"Item {n * 137 % 1000}   {n} x {n * 7.35:.2f}" for n in range(1, 10)]
    yield "a receipt", printed(["INVOICE 48213", *prices], "white", "black"), TRANSCRIBE
    words = STORY.split()
    story = [" ".join(words[start : start + 7]) for start in range(0, len(words), 7)]
    yield "a dark screen", printed(story, "#202428", "white"), TRANSCRIBE


def scores(logits: Tensor, ids: Tensor) -> Tensor:
    """Of the answer's tokens, from the logits of the last positions."""
    rows = logits[0, -TOKENS - 1 : -1].float().log_softmax(-1)
    return rows.gather(1, ids[0, -TOKENS:, None])[:, 0]


def answer(model: Any, processor: Any, sizes: dict[str, Any]) -> Iterator[Case]:
    embedded: list[Tensor] = []
    model.get_decoder().register_forward_pre_hook(
        lambda _, __, given: embedded.append(given["inputs_embeds"]), with_kwargs=True
    )
    for name, image, question in questions():
        print(f"Answering about {name}", file=sys.stderr, flush=True)
        content = [{"type": "image"}, {"type": "text", "text": question}]
        chat = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = dict(processor(text=text, images=[image], return_tensors="pt", **sizes))
        embedded.clear()
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS, eos_token_id=None)
        embeddings = torch.cat([embedded[0], model.get_input_embeddings()(ids[:, -TOKENS:])], dim=1)
        logits = model(inputs_embeds=embeddings, logits_to_keep=TOKENS + 1).logits
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        yield Case(name, image, inputs, embeddings, scores(logits, ids))


def layer_matrices(model: Any) -> list[Tensor]:
    return [weight for weight in model.get_decoder().layers.parameters() if weight.dim() == 2]


def in_q4_0(model: Any, cases: Sequence[Case]) -> tuple[Errors, int]:
    """Changes the model. Also returns the bytes of the layers."""
    kind, size, errors = gguf.GGMLQuantizationType.Q4_0, 0, []
    for weight in layer_matrices(model):
        packed = gguf.quantize(weight.detach().numpy(), kind)
        weight.data = torch.from_numpy(gguf.dequantize(packed, kind))
        size += packed.nbytes
    for case in cases:
        logits = model(inputs_embeds=case.embeddings, logits_to_keep=TOKENS + 1).logits
        errors.append(case.error(scores(logits, case.inputs["input_ids"])))
    return errors, size


def int4_bytes(model: Any) -> int:
    """Of the decoder's layers, with all that is kept for them."""
    kernels = select_kernels(torch.device("cpu"))
    packed = (kernels.pack(weight, scheme="int4") for weight in layer_matrices(model))
    return sum(x.nbytes for one in packed for x in vars(one).values() if isinstance(x, Tensor))


def in_bfloat16(name: str, cases: Sequence[Case]) -> Errors:
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.bfloat16)
    return [
        case.error(scores(model(**case.inputs).logits, case.inputs["input_ids"])) for case in cases
    ]


def in_mmcore(llm: LLM, cases: Sequence[Case], sizes: dict[str, Any]) -> Errors:
    errors = []
    for case in cases:
        ids = case.inputs["input_ids"][0].tolist()
        prompt: Any = {"prompt_token_ids": ids, "multi_modal_data": {"image": case.image}}
        settings = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [output] = llm.generate(prompt | {"mm_processor_kwargs": sizes}, settings, use_tqdm=False)
        scored: Any = output.prompt_logprobs
        pairs = zip(ids[-TOKENS:], scored[-TOKENS:], strict=True)
        errors.append(case.error(torch.tensor([own[token].logprob for token, own in pairs])))
    return errors


def table(cases: Sequence[Case], errors: dict[str, Errors]) -> str:
    lines = [
        "| Engine | Mean error | Over transformers' bfloat16 | Worst image |",
        "|---" * 4 + "|",
    ]
    for name, own in errors.items():
        worst, ratios = int(np.argmax(own)), np.divide(own, errors[ROUNDED])
        lines.append(
            f"| {name} | {np.mean(own):.4f} "
            f"| {np.mean(own) / np.mean(errors[ROUNDED]):.1f}x, at most {ratios.max():.1f}x "
            f"| {own[worst]:.4f}, {cases[worst].name} |"
        )
    return "\n".join(lines)


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct", help="a SmolVLM")
    parser.add_argument("--longest-edge", type=int, default=1024, help="default: %(default)s")
    options = parser.parse_args()
    name, sizes = options.model, {"size": {"longest_edge": options.longest_edge}}
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    cases = list(answer(model, AutoProcessor.from_pretrained(name, backend="pil"), sizes))
    errors = {ROUNDED: in_bfloat16(name, cases)}
    for label, quantization in OURS.items():
        errors[label] = in_mmcore(LLM(name, quantization=quantization), cases, sizes)
        gc.collect()
    errors[Q4_0], size = in_q4_0(model, cases)
    print(f"{name}: {TOKENS} tokens about each of {len(cases)} images\n\n{table(cases, errors)}")
    print(f"\nint4's layers take {int4_bytes(model) / size:.3f} times the bytes of Q4_0's.")
    return int(np.mean(errors["mmcore, int4"]) > np.mean(errors[Q4_0]))


if __name__ == "__main__":
    sys.exit(main())
