"""A LoRA adapter as PEFT saves it: its config, and a pair of small matrices for each module."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmcore.checkpoint import hub
from mmcore.checkpoint.arrays import StoredArray, open_arrays
from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import StartupError
from mmcore.log import logger

CONFIG = "adapter_config.json"
MERGE = "Merge the adapter into its base model, with PEFT's merge_and_unload(), and serve that."

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# A training loop's own save keeps the adapter's name, such as "default", after the letter.
_HALF = re.compile(
    r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])(?:\.\w+)?\.weight|embedding_(?P<table>[AB])(?:\.\w+)?)"
)
# Settings with which the result is not the base's plus scale * B @ A @ x.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
)
# The others, such as PiSSA's, take something out of the base's weights before training.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica")


class AdapterError(StartupError):
    """An adapter cannot be applied."""


@dataclass(frozen=True)
class Pair:
    """One module's update, scale * up @ down. An embedding's is transposed."""

    module: str
    down_name: str
    up_name: str
    down: StoredArray
    up: StoredArray
    scale: float
    embeds: bool

    @property
    def rank(self) -> int:
        return self.down.shape[0]


@dataclass(frozen=True)
class AdapterTensors:
    pairs: list[Pair]
    others: dict[str, StoredArray]  # such as the layers that were trained whole


@dataclass(frozen=True)
class Adapter:
    """Says where an adapter is and which one it is. Requests and steps carry this."""

    key: bytes  # a hash of its content
    files: Checkpoint
    weights_file: str
    stamp: tuple[int, ...]  # of its files when they were hashed
    rank: int = 0  # the largest

    @staticmethod
    def open(files: Checkpoint) -> Adapter:
        """Reads all of it once. Raises if it is not a plain LoRA adapter."""
        if not files.has(CONFIG):
            inner = sorted(files.folder.glob(f"*/{CONFIG}"))
            remedy = f"Name {inner[-1].parent}" if inner else "Name the folder that PEFT saved"
            raise AdapterError(f"{files.name} has no {CONFIG}, so it is not an adapter. {remedy}.")
        weights = _find_weights(files)
        # Some trainers save the layers that they trained in full in a file of their own.
        for other in (*files.folder.glob("*.safetensors"), *files.folder.glob("non_lora*")):
            if other.name != weights and not files.has("config.json"):
                logger.warning("%s also holds %s, which is not applied.", files.name, other.name)
        with _explaining_damage(files, weights):
            stamp = _stamp(files, weights)
            adapter = Adapter(_content_key(files, weights), files, weights, stamp)
        with adapter.reading() as tensors:
            return replace(adapter, rank=max(pair.rank for pair in tensors.pairs))

    @property
    def is_untouched(self) -> bool:
        try:
            return _stamp(self.files, self.weights_file) == self.stamp
        except OSError:
            return False

    def on_this_machine(self) -> Adapter:
        files = self.files.on_this_machine()
        if files.on_hub:
            _find_weights(files)
        return replace(self, files=files)

    def refusal(self, why: str) -> AdapterError:
        return AdapterError(f"The adapter {self.files.name} cannot be applied: {why}")

    @contextmanager
    def reading(self) -> Iterator[AdapterTensors]:
        """Raises afterwards if what was read may not be what `key` stands for."""
        files, weights = self.files, self.weights_file
        with _explaining_damage(files, weights):
            yield self._tensors(files.read_json(CONFIG), open_arrays(files.folder / weights))
            if not self.is_untouched and _content_key(files, weights) != self.key:
                raise self.refusal(
                    "its files have changed since they were read. To use the new ones, give its "
                    "path in a new LoRARequest, or restart."
                )

    def _tensors(
        self, config: Mapping[str, Any], arrays: Mapping[str, StoredArray]
    ) -> AdapterTensors:
        halves: dict[tuple[str, bool], dict[str, str]] = {}
        others = {}
        for name, array in arrays.items():
            if match := _HALF.fullmatch(name):
                own = halves.setdefault((match["module"], bool(match["table"])), {})
                if own.setdefault(match["linear"] or match["table"], name) != name:
                    raise self.refusal(f"{name} belongs to a second adapter. Save each apart.")
            else:
                others[name] = array
        self._check_kind(config, [*others, *arrays])
        if not halves:
            raise self.refusal(f"{self.weights_file} has no lora_A tensors. Save it again.")
        pairs = [self._pair(config, arrays, *module, names) for module, names in halves.items()]
        return AdapterTensors(pairs, others)

    def _check_kind(self, config: Mapping[str, Any], names: list[str]) -> None:
        example = f", which made {names[0]}" if names else ""
        if str(kind := config.get("peft_type", "LORA")).upper() != "LORA":
            raise self.refusal(f"only LoRA is run, and its peft_type is {kind}{example}. {MERGE}")
        for setting in _VARIANTS:
            if config.get(setting):
                raise self.refusal(
                    f"only plain LoRA is run, and it has {setting}{example}. {MERGE}"
                )
        if str(start := config.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
            raise self.refusal(
                f"init_lora_weights is {start!r}{example} and changed the base's weights too. "
                f"Save it with PEFT's path_initial_model_for_weight_conversion. Or: {MERGE}"
            )

    def _pair(
        self,
        config: Mapping[str, Any],
        arrays: Mapping[str, StoredArray],
        module: str,
        embeds: bool,
        names: Mapping[str, str],
    ) -> Pair:
        if len(names) == 1:
            [(letter, name)] = names.items()
            other = "B" if letter == "A" else "A"
            raise self.refusal(f"{name} has no lora_{other} to go with it. Save it again.")
        module = module.removeprefix("base_model.model.")
        try:
            rank = _by_pattern(config.get("rank_pattern"), module, config.get("r", 8))
            alpha = _by_pattern(config.get("alpha_pattern"), module, config.get("lora_alpha", 8))
            scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        except (TypeError, ValueError, AttributeError, ArithmeticError, re.error) as error:
            raise self.refusal(
                f"{CONFIG} gives {module} no usable r and lora_alpha ({error}). Repair it."
            ) from None
        for axis, name in enumerate((names["A"], names["B"])):
            array = arrays[name]
            if not array.is_float:
                raise self.refusal(f"{name} is {array.dtype}. Save it in 16 or 32-bit floats.")
            if len(array.shape) < 2 or array.shape[axis] != rank:
                raise self.refusal(
                    f"{name} has shape {list(array.shape)}, but {CONFIG} gives it rank {rank}. "
                    f"Check that the config belongs to these weights."
                )
        down, up = names["A"], names["B"]
        return Pair(module, down, up, arrays[down], arrays[up], scale, embeds)


def _by_pattern(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """As in PEFT, the first expression wins that matches the name's end, after a dot."""
    found = (v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, default)


def _find_weights(files: Checkpoint) -> str:
    for name in _WEIGHTS:
        if files.on_hub and not files.has(name):
            hub.download(files.name, [name], files.folder.name, files.download_dir, files.token)
        if files.has(name):
            return name
    raise AdapterError(f"{files.name} has neither {' nor '.join(_WEIGHTS)}. Fetch it again.")


def _stamp(files: Checkpoint, weights: str) -> tuple[int, ...]:
    stats = [(files.folder / name).stat() for name in (CONFIG, weights)]
    return tuple(n for s in stats for n in (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns))


def _content_key(files: Checkpoint, weights: str) -> bytes:
    digest = hashlib.sha256(json.dumps(files.read_json(CONFIG)).encode())
    with Path(files.folder, weights).open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.digest()


@contextmanager
def _explaining_damage(files: Checkpoint, weights: str) -> Iterator[None]:
    try:
        yield
    except (StartupError, MemoryError):
        raise
    except Exception as error:  # each format raises its own kinds
        raise AdapterError(
            f"{weights} in {files.name} cannot be read ({error}). It is missing, damaged or a Git "
            f"LFS pointer; fetch it again."
        ) from error
