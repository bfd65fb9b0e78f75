"""transformers behind a chat route, as the peer for a model whose videos vLLM cannot serve.

It is the model card's code: the processor decodes and samples, and `generate` streams. It keeps
nothing between requests. Its environment needs transformers, torchvision, av and num2words.
"""

from __future__ import annotations

import argparse
import base64
import io
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import read_video_pyav


def prepare(processor: Any, messages: list[dict[str, Any]]) -> Any:
    videos = []
    for message in messages:
        if isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        for part in message["content"]:
            if part["type"] == "video_url":
                file = io.BytesIO(base64.b64decode(part.pop("video_url")["url"].partition(",")[2]))
                videos.append(read_video_pyav(file, processor.video_processor.sample_frames))
                part["type"] = "video"
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    if not videos:
        return processor.tokenizer(text, return_tensors="pt")
    frames, metadata = map(list, zip(*videos, strict=True))
    sampled = {"videos": [frames], "video_metadata": metadata, "do_sample_frames": False}
    return processor(text=text, return_tensors="pt", **sampled)


class Streamer:
    """`generate` puts the prompt first, and then each token."""

    def __init__(self, tokenizer: Any, output: io.BufferedIOBase) -> None:
        self._tokenizer, self._output = tokenizer, output
        self._usage: dict[str, int] = {}

    def put(self, tokens: torch.Tensor) -> None:
        if not self._usage:
            self._usage = {"prompt_tokens": tokens.numel(), "completion_tokens": 0}
            return
        self._usage["completion_tokens"] += 1
        delta = {"content": self._tokenizer.decode(tokens)}
        self._send(json.dumps({"choices": [{"delta": delta}], "usage": self._usage}))

    def end(self) -> None:
        self._send("[DONE]")

    def _send(self, event: str) -> None:
        self._output.write(f"data: {event}\n\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    processor = AutoProcessor.from_pretrained(options.model)
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=dtype)

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            inputs = prepare(processor, body["messages"])
            self.send_response(200)
            self.end_headers()
            model.generate(
                **(inputs.to(dtype) if "pixel_values" in inputs else inputs),
                do_sample=False,
                max_new_tokens=body["max_tokens"],
                min_new_tokens=body["max_tokens"] if body.get("ignore_eos") else 0,
                streamer=Streamer(processor.tokenizer, self.wfile),
            )

    HTTPServer(("127.0.0.1", options.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
