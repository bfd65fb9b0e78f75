"""Soaks a server in good, bad and abandoned requests.

    python benchmarks/soak.py [--requests 5000] [--model FOLDER]

Exits with status 1 on a 5xx, an answer that transformers disagrees with, an engine restart,
anything still held at the end, or memory that grows after the caches have filled.
"""

from __future__ import annotations

import argparse
import base64
import io
import json
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from servers import memfd_bytes

Json = dict[str, Any]

_ROUTE = "/v1/chat/completions"
_TEN_REQUESTS = ["answered"] * 7 + ["refused"] * 2 + ["cut off"]
_READINGS = 20
_CACHED_IMAGE_TOKENS = 150_000  # the cache that fills last, of encoded pieces, holds 131,072
_ALLOWED_MIB = 8  # the allocators' drift; 3 KiB lost on each later request is above it
_TOLERANCE = 1e-3
_WORDS = ("what", "is", "in", "this", "picture", "fox", "naïve", "猫", "why?")
_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}assistant:"
)


def write_checkpoint(folder: Path) -> None:
    """A tiny SmolVLM with random weights."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>"])
    core.add_special_tokens([f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    transformers.Idefics3Processor(images, tokenizer, 16, _TEMPLATE).save_pretrained(folder)
    size = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id}
    text = {"model_type": "llama", "vocab_size": len(tokenizer), "num_hidden_layers": 2}
    config = transformers.Idefics3Config(
        text_config={**size, **ends, **text, "initializer_range": 0.2},
        vision_config={**size, "num_hidden_layers": 1, "image_size": 32, "patch_size": 4},
        image_token_id=core.token_to_id("<image>"),
        scale_factor=2,
        pad_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.connector.modality_projection.proj.weight, std=0.1)
    model.save_pretrained(folder)


def picture(seed: int) -> Image.Image:
    dice = random.Random(seed)
    coarse = Image.frombytes("RGB", (8, 8), dice.randbytes(192))
    return coarse.resize((dice.randint(50, 90), dice.randint(50, 90)), Image.Resampling.BICUBIC)


def png(seed: int) -> bytes:
    file = io.BytesIO()
    picture(seed).save(file, "PNG")
    return file.getvalue()


def image_part(data: bytes) -> Json:
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


@dataclass
class Choice:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""


class Job:
    """One request, made from its number alone, and what came of it."""

    def __init__(self, number: int) -> None:
        self.number, self.fate = number, _TEN_REQUESTS[number % 10]
        dice = self._dice = random.Random(number)
        new, familiar = 100 + 2 * number, dice.randrange(8)
        self.images = dice.choice([[], [familiar], [new], [new], [new], [familiar, new]])
        self.text = " ".join(dice.choices(_WORDS, k=dice.choice([1, 3, 20])))
        self.fields: Json = {
            "max_tokens": 400 if self.fate == "cut off" else dice.randint(1, 16),
            "temperature": dice.choice([0, 0, 0.8]),
            "n": dice.choice([1, 1, 1, 2]),
            "stream": self.fate == "cut off" or dice.random() < 0.5,
        }
        self.choices = [Choice() for _ in range(self.fields["n"])]
        self.new_image_tokens = 0
        self.problem: str | None = None

    def send(self, http: httpx.Client) -> None:
        parts = [image_part(png(seed)) for seed in self.images]
        body = {
            "messages": [
                {"role": "user", "content": [*parts, {"type": "text", "text": self.text}]}
            ],
            **dict.fromkeys(["ignore_eos", "logprobs", "return_token_ids"], True),
            **self.fields,
        }
        try:
            if self.fate == "refused":
                self._expect_refusal(http.post(_ROUTE, content=self._spoil(body)))
            elif self.fate == "cut off" and self._dice.random() < 0.3:
                with suppress(httpx.TimeoutException):  # leave while it is being prepared
                    timeout = httpx.Timeout(60, read=0.005)
                    http.post(_ROUTE, json={**body, "stream": False}, timeout=timeout)
            else:
                self._read_answer(http, body)
        except httpx.HTTPError as error:
            self.problem = repr(error)

    def _spoil(self, body: Json) -> str:
        def saying(content: Any) -> Json:
            return {"messages": [{"role": "user", "content": content}]}

        file = png(self.number)
        changes: list[Json] = [
            saying([image_part(file[: len(file) // 2])]),
            saying([image_part(self._dice.randbytes(300))]),
            saying([{"type": "image_url", "image_url": {"url": "data:image/png;base64"}}]),
            saying([{"type": "hologram"}]),
            saying("\ud800"),
            saying("a b " * 100_000),
            {"messages": []},
            {"temperature": -1},
            {"max_tokens": 10**9},
            {"n": 10**6},
            {"top_p": "high"},
            {"logit_bias": {"99999999": 1}},
            {"model": "another"},
        ]
        broken = [json.dumps(body)[:-9], "[" * 5000, ""]
        pick = self._dice.choice([*changes, *broken])
        return json.dumps({**body, **pick}) if isinstance(pick, dict) else str(pick)

    def _expect_refusal(self, response: httpx.Response) -> None:
        if not (response.is_client_error and response.json()["error"]["message"]):
            self.problem = f"a bad request got status {response.status_code}: {response.text:.200}"

    def _read_answer(self, http: httpx.Client, body: Json) -> None:
        patience = self._dice.randint(0, 6) if self.fate == "cut off" else -1
        with http.stream("POST", _ROUTE, json=body) as response:
            if response.status_code != 200:
                self.problem = f"status {response.status_code}: {response.read()[:200]!r}"
                return
            for count, line in enumerate(filter(None, response.iter_lines())):
                if count == patience or line == "data: [DONE]":
                    return
                self._note(json.loads(line.removeprefix("data: ")))

    def _note(self, event: Json) -> None:
        if "error" in event:
            self.problem = f"an error in the stream: {event['error']}"
        for part in event.get("choices", ()):
            choice, scores = self.choices[part["index"]], part.get("logprobs") or {}
            choice.tokens += part.get("token_ids") or []
            choice.logprobs += [entry["logprob"] for entry in scores.get("content") or ()]
            choice.text += part.get("message", part.get("delta")).get("content") or ""


class Reference:
    """transformers reads each answer back, so a near tie cannot pass for a mistake."""

    def __init__(self, folder: Path) -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        )

    @torch.inference_mode()
    def check(self, job: Job) -> str | None:
        parts = [*({"type": "image"} for _ in job.images), {"type": "text", "text": job.text}]
        chat = [{"role": "user", "content": parts}]
        text = self._processor.apply_chat_template(chat, add_generation_prompt=True)
        images = [picture(seed) for seed in job.images]
        inputs = self._processor(text=text, images=images or None, return_tensors="pt")
        if job.images and job.images[-1] >= 100:
            count = int((inputs.input_ids == self._model.config.image_token_id).sum())
            job.new_image_tokens = count // len(images)
        for choice in job.choices:
            if job.fate == "answered":
                if len(choice.tokens) != job.fields["max_tokens"]:
                    return f"{len(choice.tokens)} tokens, not {job.fields['max_tokens']}"
                if choice.text != self._processor.decode(choice.tokens, skip_special_tokens=True):
                    return f"the text {choice.text!r} is not that of the tokens {choice.tokens}"
            if choice.tokens and (problem := self._check_tokens(job, inputs, choice)):
                return problem
        return None

    def _check_tokens(self, job: Job, inputs: Any, choice: Choice) -> str | None:
        tokens = torch.tensor([choice.tokens])
        prefill = self._model(**inputs, use_cache=True)
        rest = self._model(input_ids=tokens, past_key_values=prefill.past_key_values)
        rows = torch.cat([prefill.logits[0, -1:], rest.logits[0, :-1]]).log_softmax(-1)
        expected = rows.gather(1, tokens.T)[:, 0]
        if not torch.allclose(torch.tensor(choice.logprobs), expected, rtol=0, atol=_TOLERANCE):
            return f"logprobs {choice.logprobs}, not {expected.tolist()}"
        if not job.fields["temperature"] and (rows.amax(-1) - expected).max() > _TOLERANCE:
            return f"greedy tokens {choice.tokens}, not {rows.argmax(-1).tolist()}"
        return None


@contextmanager
def serving(model: Path, log: Path) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-m", "mmcore", "serve", str(model), "--port", "0"]
    with log.open("w") as file:
        process = subprocess.Popen([*command, "--dtype", "float32"], stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 600
        while not (address := re.search(r"Serving .* at (http://\S+)", log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.1)
        with httpx.Client(base_url=address[1], timeout=300, trust_env=False) as http:
            yield http, psutil.Process(process.pid)
    finally:
        process.kill()
        process.wait()


def leftovers(http: httpx.Client) -> list[str]:
    deadline = time.monotonic() + 30
    while True:
        load = http.get("/load").json()
        held = {key: load[key] for key in ("server_load", "kv_blocks", "piece_rows") if load[key]}
        if not held or time.monotonic() > deadline:
            break
        time.sleep(0.2)
    restarts = http.get("/version").json()["restarts"]
    return [f"still held: {held}"] * bool(held) + [f"{restarts} restarts"] * bool(restarts)


def report_memory(jobs: list[Job], readings: dict[int, list[float]]) -> list[str]:
    print("requests  resident MiB  (each process)")
    when_full = {}
    for sent, sizes in readings.items():
        if sum(job.new_image_tokens for job in jobs[:sent]) > _CACHED_IMAGE_TOKENS:
            when_full[sent] = sum(sizes)
        each, note = " + ".join(f"{s:.1f}" for s in sizes), "  caches full" * (sent in when_full)
        print(f"{sent:8}  {sum(sizes):12.1f}  ({each}){note}")
    if len(when_full) < 4:
        print("Memory is not judged: the run was too short to fill the caches.")
        return []
    slope = statistics.linear_regression(list(when_full), list(when_full.values())).slope
    growth = slope * (max(when_full) - min(when_full))
    print(f"Trend after the caches filled: {growth:+.1f} MiB (allowed: {_ALLOWED_MIB}).")
    return ["memory grows after the caches have filled"] if growth > _ALLOWED_MIB else []


def soak(model: Path, log: Path, requests: int, clients: int) -> list[str]:
    jobs, readings = [Job(number) for number in range(requests)], {}
    with serving(model, log) as (http, server), ThreadPoolExecutor(clients) as pool:
        size = -(-requests // _READINGS)
        for first in range(0, requests, size):
            list(pool.map(lambda job: job.send(http), jobs[first : first + size]))
            time.sleep(1.5)  # a large request's memory goes back within a second
            tree = [server, *server.children(recursive=True)]
            readings[min(first + size, requests)] = [
                (p.memory_info().rss + memfd_bytes([p])) / 2**20 for p in tree
            ]
        problems = leftovers(http)
    if "Traceback" in log.read_text():  # a client that has left never sees its 5xx
        problems.append(f"the server logged an exception:\n{log.read_text()[-3000:]}")
    reference = Reference(model)
    for job in jobs:
        if problem := job.problem or (job.fate != "refused" and reference.check(job)):
            problems.append(f"request {job.number}: {problem}")
    fates = ", ".join(f"{count} {fate}" for fate, count in Counter(j.fate for j in jobs).items())
    checked = sum(len(choice.tokens) for job in jobs for choice in job.choices)
    print(f"{requests} requests: {fates}; {checked} tokens checked against transformers.")
    return problems + report_memory(jobs, readings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=8, help="requests under way at once")
    parser.add_argument("--model", type=Path, help="a tiny checkpoint; by default one is made")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the server is stopped too
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # 5.17 has no other name
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or Path(scratch, "model")
        if not options.model:
            write_checkpoint(model)
        problems = soak(model, Path(scratch, "log"), options.requests, options.clients)
    print(*problems[:20], f"FAILED: {len(problems)} problems" if problems else "Passed.", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
