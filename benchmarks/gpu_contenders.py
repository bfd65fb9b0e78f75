"""What gpu_serving.py times: mmcore's engine, transformers, or a server. Each answers a batch."""

from __future__ import annotations

import asyncio
import base64
import gc
import io
import json
import uuid
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from mmcore import AsyncLLMEngine, EngineArgs, LoRARequest, SamplingParams
from mmcore.sampling_params import RequestOutputKind
from mmcore.testing.transformers_processor import load_processor, load_tokenizer
from race import Race, client_for, say
from replies import Reply, Tick

CONTEXT = 8192
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95}
ADAPTERS, _RANK = 4, 16
ENGINES: dict[str, dict[str, Any]] = {
    "mmcore": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "adapters": {"enable_lora": True},
}


@dataclass(frozen=True)
class Question:
    text: str
    jpeg: bytes | None = None

    @property
    def prompt(self) -> str:
        """As the chat template writes it."""
        return f"<s>[INST]{'[IMG]' if self.jpeg else ''}{self.text}[/INST]"


@dataclass(frozen=True)
class Contender:
    description: str
    answer: Callable[[Sequence[Question], int], list[Reply]]  # all at once, to so many tokens
    fault: str = ""  # why its figures are not those of the real thing


async def _together(answers: Sequence[Coroutine[Any, Any, Reply]]) -> list[Reply]:
    return await asyncio.gather(*answers)


@contextmanager
def engine(name: str, model: Path, device: torch.device, streams: int) -> Iterator[Contender]:
    """With the server's processes, but without its HTTP, which needs a web framework."""
    settings: dict[str, Any] = {"device": device.type, "max_model_len": CONTEXT, **ENGINES[name]}
    # Random weights can loop, and a loop is easy to draft.
    args = EngineArgs(str(model), max_num_seqs=streams, speculative_config="none", **settings)
    adapters = [_write_adapter(model, n) for n in range(ADAPTERS)] if args.enable_lora else []
    served, loop = AsyncLLMEngine(args), asyncio.new_event_loop()

    async def ask(question: Question, tokens: int, number: int) -> Reply:
        prompt = {"prompt": question.prompt, "multi_modal_data": {"image": question.jpeg}}
        params = SamplingParams(
            max_tokens=tokens, ignore_eos=True, output_kind=RequestOutputKind.DELTA, **SAMPLING
        )
        reply, adapter = Reply(sent=perf_counter()), adapters and adapters[number % ADAPTERS]
        async for output in served.generate(prompt, params, uuid.uuid4().hex, adapter or None):
            reply.prompt_tokens = reply.prompt_tokens or len(output.prompt_token_ids)
            reply.output_tokens += len(output.outputs[0].token_ids)
            reply.ticks.append(Tick(perf_counter(), 0, reply.output_tokens))
        return reply

    def answer(questions: Sequence[Question], tokens: int) -> list[Reply]:
        asked = [ask(question, tokens, number) for number, question in enumerate(questions)]
        return loop.run_until_complete(_together(asked))

    info = served._client.frontend.worker_info
    graphs = [stage for stage, status in info.graphs.items() if status == "captured"]
    description = f"{info.backend} back end, {info.dtype}, graphs for {', '.join(graphs) or 'none'}"
    is_modern = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    fell_back = is_modern and not (info.backend == "cuda" and {"decode", "mixed"} <= {*graphs})
    try:
        yield Contender(description, answer, "it ran without Triton or graphs" * fell_back)
    finally:
        served.shutdown()
        loop.close()


def _write_adapter(model: Path, number: int) -> LoRARequest:
    """A random one, for every projection of the decoder."""
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(model)
        layers = transformers.LlavaForConditionalGeneration(config).named_modules()
    tensors, folder = {}, model / "adapters" / str(number)
    for name, layer in layers:
        if "language_model" in name and name.endswith("_proj"):
            shapes = {"A": (_RANK, layer.in_features), "B": (layer.out_features, _RANK)}
            for side, shape in shapes.items():
                tensors[f"base_model.model.{name}.lora_{side}.weight"] = torch.randn(shape) / 1000
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return LoRARequest(f"adapter-{number}", 1 + number, str(folder))


@contextmanager
def server(url: str) -> Iterator[Contender]:
    loop, client = asyncio.new_event_loop(), client_for(url)

    def ask(question: Question, tokens: int) -> Coroutine[Any, Any, Reply]:
        image = question.jpeg and base64.b64encode(question.jpeg).decode()
        chat = [say("user", question.text, f"data:image/jpeg;base64,{image}" if image else None)]
        fields = {"ignore_eos": True, **SAMPLING}
        return race.ask(chat, tokens, Reply(watch_repeats=False), fields=fields)

    def answer(questions: Sequence[Question], tokens: int) -> list[Reply]:
        return loop.run_until_complete(_together([ask(one, tokens) for one in questions]))

    try:
        models = loop.run_until_complete(client.get("/v1/models")).raise_for_status().json()
        race = Race(client, models["data"][0]["id"])
        yield Contender(f"serving {race.model}", answer)
    finally:
        loop.run_until_complete(client.aclose())
        loop.close()


class _Clock:
    """A streamer for `generate`, which first puts the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        del self.times[0]


class _Transformers:
    """One batch for all the questions, or as few as fit in memory."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        kind: Any = transformers.LlavaForConditionalGeneration
        self.model = kind.from_pretrained(folder, dtype=dtype).to(device)
        self._processor = load_processor(folder, self.model, load_tokenizer(folder))
        self._largest_batch = 1 << 30

    def answer(self, questions: Sequence[Question], tokens: int) -> list[Reply]:
        while True:
            sent, size = perf_counter(), min(len(questions), self._largest_batch)
            batches = (questions[at : at + size] for at in range(0, len(questions), size))
            try:
                return [reply for own in batches for reply in self._generate(own, tokens, sent)]
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
            self._largest_batch = size // 2
            print(f"transformers ran out of memory, and now takes {size // 2} at a time.")

    @torch.inference_mode()
    def _generate(self, questions: Sequence[Question], tokens: int, sent: float) -> list[Reply]:
        embeddings, clock = torch.cat([*map(self._embed, questions)]), _Clock()
        self.model.generate(
            inputs_embeds=embeddings,
            attention_mask=torch.ones_like(embeddings[..., 0], dtype=torch.long),
            max_new_tokens=tokens,
            min_new_tokens=tokens,
            do_sample=True,
            top_k=0,
            pad_token_id=self._processor.tokenizer.pad_token_id,
            streamer=clock,
            **SAMPLING,
        )
        ticks = [Tick(time, 0, count) for count, time in enumerate(clock.times, 1)]
        sizes: dict[str, Any] = {"prompt_tokens": embeddings.shape[1], "output_tokens": len(ticks)}
        return [Reply(sent=sent, ticks=ticks, **sizes) for _ in questions]

    def _embed(self, question: Question) -> torch.Tensor:
        """An image at a time, since its tower would attend over a whole batch's, under a mask."""
        images = [Image.open(io.BytesIO(question.jpeg))] if question.jpeg else None
        inputs = self._processor(text=question.prompt, images=images, return_tensors="pt")
        model, ids = self.model, inputs["input_ids"].to(self.model.device)
        embeddings: torch.Tensor = model.get_input_embeddings()(ids)
        if images:
            [features] = model.get_image_features(
                pixel_values=inputs["pixel_values"].to(model.device, model.dtype),
                image_sizes=inputs["image_sizes"],
                vision_feature_layer=model.config.vision_feature_layer,
                vision_feature_select_strategy=model.config.vision_feature_select_strategy,
            ).pooler_output
            embeddings[ids == model.config.image_token_id] = features
        return embeddings


@contextmanager
def generating(model: Path, device: torch.device, dtype: torch.dtype) -> Iterator[Contender]:
    loaded = _Transformers(model, device, dtype)
    try:
        yield Contender(f"version {transformers.__version__}, generate()", loaded.answer)
    finally:
        del loaded.model
        gc.collect()
        torch.cuda.empty_cache()
