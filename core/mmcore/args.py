"""The engine's and the server's settings. Each field is also a flag of `mmcore serve`."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from mmcore.compat.lora_modules import LoRAModule, read_lora_modules
from mmcore.compat.rules import as_flag
from mmcore.compat.table import IDLE_VALUES, SETTINGS
from mmcore.errors import StartupError
from mmcore.speculative_config import Speculation, read_speculation

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
DEFAULT_IMAGE_LIMIT = 64
_DEFAULT_VIDEO_LIMIT = 8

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
    "scheduling_policy": ("fcfs", "priority"),
    "attention_backend": ("auto", "flash", "triton", "torch"),
    "distributed_executor_backend": ("mp", "uni", "ray"),
    "load_format": ("auto", "safetensors", "pt", "hf", "mistral", "dummy"),
    "tokenizer_mode": ("auto", "hf", "slow", "mistral"),
    "config_format": ("auto", "hf", "mistral"),
    "model_impl": ("auto", "vllm", "transformers"),
}
_LORA_LIMITS = ("max_loras", "max_lora_rank", "max_cpu_loras")

T = TypeVar("T")


def _setting(default: T, help: str) -> T:
    return field(default=default, metadata={"help": help})


def _without_effect() -> Any:
    """A name in `SETTINGS` that has no effect, and that release 1.0 made a field."""
    return field(default=None, metadata={"no_effect": True})


def setting_types(settings: type[Any]) -> Mapping[str, Any]:
    """Each field's plain type: `int` for `int | None`, and `Mapping` for `Mapping[str, int]`."""
    types = {}
    for name, hint in get_type_hints(settings).items():
        first = get_args(hint)[0] if isinstance(hint, UnionType) else hint
        types[name] = get_origin(first) or first
    return types


def _check_positive(settings: Any, types: Mapping[str, Any], but: Sequence[str] = ()) -> None:
    for name, kind in types.items():
        value = getattr(settings, name)
        if kind in (int, float) and name not in but and value is not None:
            whole = kind is int
            if not (isinstance(value, int if whole else int | float) and value > 0):
                number = "whole number" if whole else "number"
                raise StartupError(f"{name} must be a positive {number}, not {value!r}.")


def image_background(media_io_kwargs: Mapping[str, Any] | None) -> tuple[int, int, int]:
    """The colour behind an image's transparent parts."""
    image, key = (media_io_kwargs or {}).get("image") or {}, "rgba_background_color"
    if isinstance(image, Mapping) and image.keys() <= {key}:
        colour = image.get(key, (255, 255, 255))
        levels = colour if isinstance(colour, list | tuple) else ()
        if len(levels) == 3 and all(level in range(256) for level in levels):
            return int(levels[0]), int(levels[1]), int(levels[2])
    raise StartupError(
        f'media_io_kwargs has {image!r} for images. Only {{"{key}": [R, G, B]}} is supported, '
        f"with levels from 0 to 255."
    )


def _not_supported(name: str, why: str) -> StartupError:
    return StartupError(f"{as_flag(name)} ({name}) is not supported: {why}")


def _with_vllms_other_settings(kind: type[T]) -> type[T]:
    """Lets the constructor take the names in `SETTINGS` that are not fields."""
    construct, own = kind.__init__, kind.__annotations__

    @functools.wraps(construct)
    def sort_then_construct(self: Any, *values: Any, **given: Any) -> None:
        kept, self._ignored = SETTINGS.split(given, own, kind.__name__, _not_supported)
        construct(self, *values, **kept)

    kind.__init__ = sort_then_construct  # type: ignore[method-assign]
    return kind


@_with_vllms_other_settings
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
    quantization: str | None = _setting(None, "int8 or int4 quantises weights as they load")
    plugin: str | None = _setting(None, "the plugin to use, where several claim the checkpoint")
    device: str = _setting("auto", "auto, cpu or cuda")
    seed: int | None = _setting(None, "makes the sampling of unseeded requests repeatable")
    max_model_len: int | None = _setting(None, "context length; by default the most that fits")
    max_num_seqs: int | None = _setting(None, "requests run at once (64 on a CPU, 256 on a GPU)")
    max_num_batched_tokens: int | None = _setting(None, "tokens in a step (CPU 512, GPU 8192)")
    max_logprobs: int = _setting(20, "the most alternatives per token; -1 for no limit")
    limit_mm_per_prompt: Mapping[str, int] | None = _setting(None, "as image=64,video=8, or JSON")
    mm_processor_kwargs: Mapping[str, Any] | None = _setting(None, "image and video settings")
    max_image_tokens: int | None = _setting(None, "use the largest layout within this many tokens")
    allowed_media_domains: Sequence[str] | None = _setting(
        None, "the only hosts that media URLs may name, private ones too; * adds all public ones"
    )
    allowed_local_media_path: str | None = _setting(None, "the folder that file:// URLs may read")
    media_fetch_timeout: float = _setting(10.0, "seconds to download an image; a video gets thrice")
    max_media_bytes: int = _setting(128 << 20, "the largest file taken from a URL")
    max_image_pixels: int = _setting(256_000_000, "the largest image, checked before decoding")
    step_timeout: float = _setting(60.0, "seconds without progress before the engine is restarted")
    gpu_memory_utilization: float = _setting(0.9, "the share of memory to use, on a CPU too")
    kv_cache_memory_bytes: int | None = _setting(None, "the KV cache's size; by default measured")
    num_gpu_blocks_override: int | None = _setting(None, "the KV cache's size in blocks")
    enable_prefix_caching: bool = _setting(True, "reuse the KV cache of shared prefixes")
    enforce_eager: bool = _setting(False, "capture no graphs")
    attention_backend: str = _setting("auto", "on a GPU: auto, flash, triton or torch")
    tensor_parallel_size: int = _setting(1, "devices that each copy of the model is spread over")
    data_parallel_size: int = _setting(1, "copies of the model behind one address")
    distributed_executor_backend: str = _setting("mp", "mp (this machine) or ray (a Ray cluster)")
    disable_custom_all_reduce: bool | None = _without_effect()
    enable_chunked_prefill: bool | None = _without_effect()
    trust_remote_code: bool | None = _without_effect()
    block_size: int | None = _without_effect()
    swap_space: float | None = _without_effect()
    enable_prompt_tokens_details: bool | None = _without_effect()
    max_log_len: int | None = _without_effect()
    disable_log_requests: bool | None = _setting(None, "as --disable-uvicorn-access-log")
    disable_log_stats: bool | None = _without_effect()
    disable_uvicorn_access_log: bool | None = _setting(None, "log no line for each request")
    uvicorn_log_level: str | None = _setting(None, "warning or above logs no line for each request")
    enable_auto_tool_choice: bool | None = _without_effect()
    tool_call_parser: str | None = _without_effect()
    chat_template_content_format: str | None = _without_effect()
    enable_request_id_headers: bool | None = _without_effect()
    mm_processor_cache_gb: float | None = _without_effect()
    hf_token: str | None = field(
        default=None, repr=False, metadata={"help": "for a gated repository; or set HF_TOKEN"}
    )
    hf_overrides: Mapping[str, Any] | None = _setting(None, "changes to the model's config.json")
    tokenizer_revision: str | None = _setting(None, "a branch, tag or commit of the tokenizer")
    generation_config: str = _setting("auto", "sampling defaults: auto, vllm (none), or a folder")
    override_generation_config: Mapping[str, Any] | None = _setting(None, "changes to those")
    default_chat_template_kwargs: Mapping[str, Any] | None = _setting(None, "template variables")
    language_model_only: bool = _setting(False, "take no images or videos, and save their memory")
    media_io_kwargs: Mapping[str, Any] | None = _setting(None, "background colour; video frames")
    rope_scaling: Mapping[str, Any] | None = _setting(None, "as that key of --hf-overrides")
    rope_theta: float | None = _setting(None, "likewise")
    scheduling_policy: str = _setting("fcfs", "fcfs, or priority to heed each request's priority")
    reasoning_parser: str | None = _setting(None, "any name: says that this checkpoint thinks")
    model_impl: str = _setting("auto", "transformers runs that library's model; vllm never does")
    enable_lora: bool = _setting(False, "let requests bring LoRA adapters")
    lora_modules: Sequence[Any] | None = _setting(None, "adapters to serve, each as name=path")
    max_loras: int | None = _setting(None, "adapters in one step (those named, up to 8; or 4)")
    max_lora_rank: int | None = _setting(None, "the largest rank (16, or that of a named adapter)")
    max_cpu_loras: int | None = _setting(None, "adapters kept in host memory (those named)")
    speculative_config: Any = _setting(None, "how tokens are drafted: JSON, a method, or none")
    spec_method: Any = _setting(None, "its method: auto, none, self, mtp, ngram or grammar")
    spec_model: str | None = _setting(None, "its model; ngram is the only one")
    spec_tokens: int | None = _setting(None, "its num_speculative_tokens: the most drafts at once")
    max_video_seconds: float = _setting(14400.0, "the longest video")

    def __post_init__(self) -> None:
        self._ignored: dict[str, str] = getattr(self, "_ignored", {})  # from a name to the reason
        for name in ("model", "tokenizer", "download_dir", "chat_template", "generation_config"):
            if isinstance(getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(getattr(self, name)))
        if self.enable_prefix_caching is None:  # vLLM's spelling of "the default"
            self.enable_prefix_caching = True
        if self.max_model_len == -1:  # likewise
            self.max_model_len = None
        if isinstance(self.allowed_media_domains, str):
            self.allowed_media_domains = [self.allowed_media_domains]
        self.distributed_executor_backend = self.distributed_executor_backend or "mp"
        backend = str(self.attention_backend or "auto").lower()  # vLLM writes FLASH_ATTN
        self.attention_backend = backend.removesuffix("_attn").removesuffix("_sdpa")
        self.allowed_local_media_path = self.allowed_local_media_path or None
        self.quantization = None if self.quantization in ("", "None") else self.quantization
        self.generation_config = self.generation_config or "auto"
        self.model_impl = str(self.model_impl or "auto").lower()
        self.enable_lora = bool(self.enable_lora)
        self.lora_modules = read_lora_modules(self.lora_modules) or None
        for name in _LORA_LIMITS:  # 0 and -1 ask for the default
            if getattr(self, name) in (0, -1):
                setattr(self, name, None)
        self._drop_idle_values()
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPES.get(dtype, dtype)
        self._check()

    def _drop_idle_values(self) -> None:
        for name, rule in IDLE_VALUES.items():
            if name == "quantization":  # whether it has an effect depends on the checkpoint
                continue
            if any(fnmatchcase(str(getattr(self, name)), pattern) for pattern in rule.kinds):
                self._ignored[name] = rule.reason
                setattr(self, name, getattr(EngineArgs, name))

    def _check(self) -> None:
        for name, choices in {**_CHOICES, "dtype": tuple(_DTYPES)}.items():
            if getattr(self, name) not in choices:
                known = ", ".join(filter(None, choices))
                raise StartupError(
                    f"{name} is {getattr(self, name)!r}; choose from {known}, or leave it out."
                )
        unbounded = "seed", "swap_space", "max_log_len", "max_logprobs", "mm_processor_cache_gb"
        _check_positive(self, setting_types(EngineArgs), but=(*unbounded, "spec_tokens"))
        self._read_speculation()
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError(
                f"gpu_memory_utilization is a share, above 0 and at most 1, "
                f"not {self.gpu_memory_utilization}."
            )
        for name, wanted in setting_types(EngineArgs).items():
            if wanted is Mapping and not isinstance(getattr(self, name) or {}, Mapping):
                raise StartupError(f"{name} must be a JSON object, not {getattr(self, name)!r}.")
        image_background(self.media_io_kwargs)
        for kind in self.limit_mm_per_prompt or {}:
            if kind not in ("image", "video", "audio"):
                raise StartupError(f"limit_mm_per_prompt names {kind!r}; write it as image=4.")
        for kind, limit in ("image", self.image_limit), ("video", self.video_limit):
            if not isinstance(limit, int) or limit < 0:
                raise StartupError(f"The {kind} limit must be 0 or more, not {limit!r}.")

    @property
    def config_overrides(self) -> dict[str, Any]:
        rope = {"rope_scaling": self.rope_scaling, "rope_theta": self.rope_theta}
        return {**{key: value for key, value in rope.items() if value}, **(self.hf_overrides or {})}

    @property
    def _speculation(self) -> Speculation:
        return self._read_speculation()[0]

    def _read_speculation(self) -> tuple[Speculation, list[str]]:
        flags = {name: getattr(self, name) for name in ("spec_method", "spec_model", "spec_tokens")}
        return read_speculation(self.speculative_config, **flags)

    @property
    def _named_adapters(self) -> list[LoRAModule]:
        return read_lora_modules(self.lora_modules)

    def _check_adapter_names(self, model_names: Sequence[str]) -> None:
        for module in self._named_adapters:
            if module.name in model_names:
                raise StartupError(
                    f"{module.name!r} names both the model and an adapter. Rename the adapter in "
                    f"--lora-modules."
                )

    def _refuse_named_adapters(self, command: str) -> None:
        for module in self._named_adapters:
            raise StartupError(
                f"{command} has no requests that could pick one of --lora-modules. Give the "
                f"adapter as the model: --model {module.path}"
            )

    @property
    def image_limit(self) -> int:
        return self._limit("image", DEFAULT_IMAGE_LIMIT)

    @property
    def video_limit(self) -> int:
        """`image=0` alone sets no memory aside for the encoder, so it refuses videos too."""
        return self._limit("video", _DEFAULT_VIDEO_LIMIT if self.image_limit else 0)

    def _limit(self, kind: str, default: int) -> int:
        if self.language_model_only:
            return 0
        limit: Any = (self.limit_mm_per_prompt or {}).get(kind, default)
        return limit.get("count", default) if isinstance(limit, Mapping) else limit  # type: ignore[no-any-return]

    def notices(self) -> list[str]:
        """One line for each setting that was given and has nothing to do."""
        idle = [f.name for f in fields(self) if "no_effect" in f.metadata]
        reasons = {n: SETTINGS.rule_of[n].reason for n in idle if getattr(self, n) is not None}
        reasons |= self._ignored
        if not (self.enable_lora or self.lora_modules):
            given = (name for name in _LORA_LIMITS if getattr(self, name))
            reasons |= dict.fromkeys(given, "it is for --enable-lora and --lora-modules")
        for kind in sorted((self.media_io_kwargs or {}).keys() - {"image", "video"}):
            reasons[f"media_io_kwargs.{kind}"] = "only images and videos are served"
        lines = [f"{as_flag(name)} has no effect: {reason}." for name, reason in reasons.items()]
        return lines + self._read_speculation()[1]

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Gives a script's own parser the engine's flags."""
        from mmcore.cli.flags import add_flags

        add_flags(parser, "engine", EngineArgs)
        parser.set_defaults(**{setting.name: setting.default for setting in fields(EngineArgs)})
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> EngineArgs:
        from mmcore.cli.flags import read_flags

        return read_flags(args, cls)


AsyncEngineArgs = EngineArgs


@dataclass
class ServerArgs:
    host: str = _setting("127.0.0.1", "the address to listen on")
    port: int = _setting(8000, "0 picks a free one")
    served_model_name: Sequence[str] | None = _setting(None, "what clients call the model")
    api_key: Sequence[str] | None = _setting(None, "guards all but /health; or set MMCORE_API_KEY")
    allowed_origins: Sequence[str] | None = _setting(None, "web origins that may call the server")
    max_body_bytes: int = _setting(256 << 20, "the largest request body")
    max_json_depth: int = _setting(64, "the deepest nesting in a request body")
    max_n: int = _setting(128, "the most choices for a prompt")
    max_stop_strings: int = _setting(256, "the most stop strings in a request")
    max_queue_length: int = _setting(2048, "the most prompts under way, running or waiting")
    send_timeout: float = _setting(60.0, "seconds until a client that reads nothing is dropped")
    drain_timeout: float = _setting(300.0, "seconds that open requests get after SIGTERM")
    root_path: str | None = _setting(None, "the prefix under which a proxy publishes the server")
    ssl_certfile: str | None = _setting(None, "serve HTTPS with this PEM certificate chain")
    ssl_keyfile: str | None = _setting(None, "its private key, unless that file holds it")
    ssl_ca_certs: str | None = _setting(None, "the authorities that sign clients' certificates")
    ssl_cert_reqs: int = _setting(0, "a client's certificate: 0 unasked, 1 optional, 2 required")
    ssl_ciphers: str | None = _setting(None, "OpenSSL's list of ciphers, for TLS 1.2")
    enable_ssl_refresh: bool = _setting(False, "load the TLS files again when they change")
    disable_access_log_for_endpoints: str | None = _setting(
        None, "paths whose requests are not logged, as /health,/metrics"
    )

    def __post_init__(self) -> None:
        _check_positive(self, setting_types(ServerArgs), but=("port", "ssl_cert_reqs"))
        from_environment = os.environ.get("MMCORE_API_KEY") or os.environ.get("VLLM_API_KEY")
        if self.api_key is None and from_environment:
            self.api_key = [from_environment]
        if not all(self.api_key or ()):
            raise StartupError("--api-key is empty. Give a key, or leave the flag out.")
