"""The engine's settings. Each field is also a flag of `mmcore serve`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from mmcore.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
DEFAULT_IMAGE_LIMIT = 64

_DTYPES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "fp16": "float16",
    "half": "float16",
    "float32": "float32",
    "fp32": "float32",
    "float": "float32",
}
_CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "load_format": ("auto", "safetensors", "pt", "hf", "mistral", "dummy"),
    "tokenizer_mode": ("auto", "hf", "slow", "mistral"),
    "config_format": ("auto", "hf", "mistral"),
}
_COUNTS = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "max_logprobs",
)

T = TypeVar("T")


def _setting(default: T, help: str) -> T:
    return field(default=default, metadata={"help": help})


def _without_effect(reason: str) -> Any:
    """A vLLM setting that is accepted, so that scripts carry over, and reported once."""
    return field(default=None, metadata={"help": f"no effect: {reason}", "no_effect": reason})


@dataclass
class EngineArgs:
    model: str = _setting(DEFAULT_MODEL, "a Hugging Face repository or a local folder")
    tokenizer: str | None = _setting(None, "take the tokenizer from another repository or folder")
    tokenizer_mode: str = _setting("auto", "mistral prefers that format, where there are two")
    config_format: str = _setting("auto", "as --tokenizer-mode")
    chat_template: str | None = _setting(None, "a Jinja chat template, or the path of one")
    revision: str | None = _setting(None, "a branch, tag or commit of the repository")
    download_dir: str | None = _setting(None, "where to cache downloads")
    load_format: str = _setting("auto", "auto, safetensors, pt, mistral, or dummy (random weights)")
    dtype: Any = _setting("auto", "auto, bfloat16, float16 (half) or float32 (float)")
    device: str = _setting("auto", "auto, cpu or cuda")
    seed: int | None = _setting(None, "makes the sampling of unseeded requests repeatable")
    max_model_len: int | None = _setting(None, "context length; by default the most that fits")
    max_num_seqs: int | None = _setting(None, "requests run at once (64 on a CPU, 256 on a GPU)")
    max_num_batched_tokens: int | None = _setting(None, "tokens in a step (CPU 512, GPU 8192)")
    max_logprobs: int = _setting(20, "the most alternatives a request may ask for per token")
    limit_mm_per_prompt: Mapping[str, int] | None = _setting(None, "image=N or JSON (default 64)")
    mm_processor_kwargs: Mapping[str, Any] | None = _setting(None, "the family's image settings")
    allowed_media_domains: Sequence[str] | None = _setting(
        None, "hosts that image URLs may name although their address is private"
    )
    allowed_local_media_path: str | None = _setting(None, "the folder that file:// URLs may read")
    gpu_memory_utilization: float = _setting(0.9, "the share of memory to use, on a CPU too")
    kv_cache_memory_bytes: int | None = _setting(None, "the KV cache's size; by default measured")
    num_gpu_blocks_override: int | None = _setting(None, "the KV cache's size in blocks")
    enable_prefix_caching: bool = _setting(True, "reuse the KV cache of shared prefixes")
    enforce_eager: bool = _setting(False, "capture no graphs")
    tensor_parallel_size: int = _setting(1, "only 1 is supported")
    enable_chunked_prefill: bool | None = _without_effect("prefill is always chunked")
    trust_remote_code: bool | None = _without_effect("a checkpoint's code is never run")
    block_size: int | None = _without_effect("the back end chooses the block size")
    swap_space: float | None = _without_effect("preempted requests are recomputed")
    enable_prompt_tokens_details: bool | None = _without_effect("cached tokens are always reported")
    max_log_len: int | None = _without_effect("prompts are never logged")
    disable_log_requests: bool | None = _without_effect("requests are never logged")
    disable_log_stats: bool | None = _without_effect("no statistics are logged")

    def __post_init__(self) -> None:
        for name in ("model", "tokenizer", "download_dir", "chat_template"):
            if isinstance(getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(getattr(self, name)))
        if self.enable_prefix_caching is None:  # vLLM's spelling of "the default"
            self.enable_prefix_caching = True
        if self.max_model_len == -1:  # likewise
            self.max_model_len = None
        if isinstance(self.allowed_media_domains, str):
            self.allowed_media_domains = [self.allowed_media_domains]
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPES.get(dtype, dtype)
        self._check()

    def _check(self) -> None:
        for name, choices in {**_CHOICES, "dtype": tuple(_DTYPES)}.items():
            if getattr(self, name) not in choices:
                raise StartupError(
                    f"{name} is {getattr(self, name)!r}; choose from {', '.join(choices)}."
                )
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise StartupError(f"{name} must be a positive whole number, not {value!r}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError(
                f"gpu_memory_utilization is a share, above 0 and at most 1, "
                f"not {self.gpu_memory_utilization}."
            )
        for name in ("limit_mm_per_prompt", "mm_processor_kwargs"):
            if not isinstance(getattr(self, name) or {}, Mapping):
                raise StartupError(f"{name} must be a JSON object, not {getattr(self, name)!r}.")
        for kind in self.limit_mm_per_prompt or {}:
            if kind not in ("image", "video", "audio"):
                raise StartupError(f"limit_mm_per_prompt names {kind!r}; write it as image=4.")
        if not isinstance(self.image_limit, int) or self.image_limit < 0:
            raise StartupError(f"The image limit must be 0 or more, not {self.image_limit!r}.")
        if self.tensor_parallel_size != 1:
            raise StartupError("Tensor parallelism is not supported; use tensor_parallel_size=1.")

    @property
    def image_limit(self) -> int:
        limit: Any = (self.limit_mm_per_prompt or {}).get("image", DEFAULT_IMAGE_LIMIT)
        return limit.get("count", DEFAULT_IMAGE_LIMIT) if isinstance(limit, Mapping) else limit  # type: ignore[no-any-return]

    def notices(self) -> list[str]:
        """One line for each setting that was given and has nothing to do."""
        return [
            f"--{setting.name.replace('_', '-')} has no effect: {setting.metadata['no_effect']}."
            for setting in fields(self)
            if "no_effect" in setting.metadata and getattr(self, setting.name) is not None
        ]


AsyncEngineArgs = EngineArgs
