"""Finds a checkpoint's quantised format in its config, and refuses one that cannot be read.

The tensors say which layers are quantised and how. This keeps only what they cannot say.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mmcore.checkpoint.files import Checkpoint
from mmcore.checkpoint.names import WORKING_FORMATS
from mmcore.errors import StartupError

Stated = Mapping[str, Any]

_OTHER_FILES = ("params.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json")
_ALIASES = {"sparseml": "compressed-tensors", "intel/auto-round": "auto-round", "mxfp8": "fp8"}
# For a config that does not name its method.
_TELLING_KEYS = {
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "qformat_weight": "fp8",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "w_bit": "awq",
    "desc_act": "gptq",
}
_COMPRESSED_FORMATS = (
    *("dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)
# The bits of a weight and the sizes of its blocks, by ModelOpt's name for the scheme.
_MODELOPT = {
    "FP8": (8, ()),
    "FP8_PER_CHANNEL_PER_TOKEN": (8, ()),
    "FP8_PB_WO": (8, (128,)),
    "MXFP8": (8, (32,)),
    "NVFP4": (4, (16,)),
    "W4A16_NVFP4": (4, (16,)),
}


@dataclass(frozen=True)
class PublishedFormat:
    method: str  # transformers' quant_method
    bits: int  # of most weights
    # How many rows or columns may share a scale. The shapes leave that open if the last block is
    # cut short.
    block_sizes: tuple[int, ...] = ()
    zero_offset: int = 0  # what GPTQ's first format subtracts from the zeros that it stores
    has_zeros: bool = False  # whether every layer of integers must store its zeros
    symmetric: bool = False  # whether every layer's zero is stated to be the middle code


class _Lacking(Exception):
    """Its text completes "the checkpoint is quantised with ..."."""


def published_format(checkpoint: Checkpoint) -> PublishedFormat | None:
    """None if the weights are floats."""
    try:
        if not (stated := _stated(checkpoint)):
            return None
        method = _method(stated)
        if method is None:
            raise _Lacking("a method that its config does not name")
        if method not in _METHODS:
            raise _Lacking(f"{method!r:.40}")
        return _METHODS[method](stated)
    except _Lacking as lacking:
        raise StartupError(
            f"{checkpoint.name} is quantised with {lacking}, which is not supported. "
            f"{WORKING_FORMATS}"
        ) from None
    except (AttributeError, TypeError, ValueError) as error:
        raise StartupError(
            f"The quantization config of {checkpoint.name} is malformed ({error}). Use the one "
            f"that was published with the weights."
        ) from error


def _stated(checkpoint: Checkpoint) -> Stated:
    config = checkpoint.config
    if isinstance(mlx := config.get("quantization"), Mapping) and "group_size" in mlx:
        raise _Lacking("MLX")
    text = config.get("text_config")
    for holder in (config, text if isinstance(text, Mapping) else {}):
        if stated := holder.get("quantization_config") or holder.get("compression_config"):
            # Some writers state the version of GPTQ only in their own file.
            beside = _method(stated) == "gptq" and checkpoint.read_json("quantize_config.json")
            return {**(beside or {}), **stated}
    params, modelopt, *others = (_read_if_possible(checkpoint, file) for file in _OTHER_FILES)
    elsewhere = params.get("quantization_config"), params.get("quantization"), modelopt, *others
    # These files may be another program's, beside weights that are floats.
    return next((own for own in elsewhere if isinstance(own, Mapping) and _method(own)), {})


def _read_if_possible(checkpoint: Checkpoint, file: str) -> Stated:
    try:
        return checkpoint.read_json(file)
    except StartupError:
        return {}


def _method(stated: Stated) -> str | None:
    if method := str(stated.get("quant_method") or "").lower():
        return "modelopt" if method.startswith("modelopt") else _ALIASES.get(method, method)
    keys = {*stated, *(stated.get("quantization") or ())}
    return next((method for key, method in _TELLING_KEYS.items() if key in keys), None)


def _bits(method: str, stated: Iterable[Any]) -> int:
    """The first of `stated`. Layers of 16 bits or more are stored as floats."""
    widths = [int(bits) for bits in stated if bits is not None]
    for bits in widths:
        if bits not in (4, 8, 16, 32):
            raise _Lacking(f"{method} in {bits} bits")
    return widths[0] if widths else 4


def _sizes(stated: Iterable[Any]) -> tuple[int, ...]:
    return tuple(sorted({int(size) for size in stated if size and int(size) > 0}))


def _fp8(stated: Stated) -> PublishedFormat:
    for kind in (stated.get("fmt"), stated.get("qformat_weight")):
        if kind and ("e4m3" not in kind or "fnuz" in kind):
            raise _Lacking(f"the number format {kind!r:.40}")
    sizes = _sizes(stated.get("weight_block_size") or (128,))
    return PublishedFormat(str(_method(stated)), 8, sizes)


def _compressed_tensors(stated: Stated) -> PublishedFormat:
    if (stated.get("sparsity_config") or {}).get("format") not in (None, "dense"):
        raise _Lacking("compressed-tensors' sparse storage")
    _check_transforms(stated.get("transform_config") or {})
    groups = [g for g in (stated.get("config_groups") or {}).values() if isinstance(g, Mapping)]
    for holder in (stated, *groups):
        if (kind := holder.get("format")) and kind not in _COMPRESSED_FORMATS:
            raise _Lacking(f"compressed-tensors' format {kind!r:.40}")
    schemes = [group["weights"] for group in groups if group.get("weights")]
    sizes: list[Any] = []
    for scheme in schemes:
        block = scheme.get("block_structure") or ()
        sizes += [scheme.get("group_size"), *(block.split("x") if type(block) is str else block)]
    bits = _bits("compressed-tensors", [*(scheme.get("num_bits") for scheme in schemes), 16])
    has_zeros = {scheme.get("symmetric", True) for scheme in schemes} == {False}
    return PublishedFormat("compressed-tensors", bits, _sizes(sizes), has_zeros=has_zeros)


def _check_transforms(stated: Stated) -> None:
    """A rotation that was folded into the weights needs nothing more."""
    for group in (stated.get("config_groups") or {}).values():
        for place in group.get("apply") or ():
            if place.get("location") not in ("weight_input", "weight_output"):
                raise _Lacking("compressed-tensors' transforms of activations")


def _layout(method: str, stated: Stated, keys: Iterable[str], known: tuple[str, ...]) -> str:
    layout = str(next(filter(None, map(stated.get, keys)), known[0])).lower()
    if layout not in known:
        raise _Lacking(f"{method} in the {layout!r:.40} layout")
    return layout


def _packed_integers(method: str, stated: Stated, zero_offset: int) -> PublishedFormat:
    by_layer = {**(stated.get("dynamic") or {}), **(stated.get("extra_config") or {})}
    schemes = [stated, *(own for own in by_layer.values() if isinstance(own, Mapping))]
    bits = _bits(method, (own.get("bits", own.get("w_bit")) for own in schemes))
    sizes = _sizes(own.get("group_size", own.get("q_group_size")) for own in schemes)
    has_zeros = stated.get("zero_point") is True
    symmetric = all(own.get("sym", stated.get("sym")) is True for own in schemes)
    return PublishedFormat(method, bits, sizes, zero_offset, has_zeros, symmetric)


def _awq(stated: Stated) -> PublishedFormat:
    _layout("awq", stated, ("version", "format"), ("gemm",))
    if stated.get("backend") == "llm-awq":
        raise _Lacking("awq in the 'llm-awq' layout")
    found = _packed_integers("awq", stated, 0)
    if found.bits != 4:
        raise _Lacking(f"awq in {found.bits} bits")
    return found


def _gptq(stated: Stated) -> PublishedFormat:
    if stated.get("is_marlin_format"):
        raise _Lacking("gptq in the 'marlin' layout")
    layout = _layout("gptq", stated, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    return _packed_integers("gptq", stated, int(layout == "gptq"))


def _auto_round(stated: Stated) -> PublishedFormat:
    known = ("auto_round:auto_gptq", "auto_round:auto_awq")
    _layout("auto-round", stated, ("packing_format", "backend"), known)
    _layout("auto-round", stated, ("data_type",), ("int",))
    return _packed_integers("auto-round", stated, 1)


def _bitsandbytes(stated: Stated) -> PublishedFormat:
    return PublishedFormat("bitsandbytes", 8 if stated.get("load_in_8bit") else 4)


def _modelopt(stated: Stated) -> PublishedFormat:
    stated = {**stated, **(stated.get("quantization") or {})}
    layers = (stated.get("quantized_layers") or {}).values()
    names = {str(own.get("quant_algo")).upper() for own in (stated, *layers)}
    names -= {"NONE", "MIXED_PRECISION"}
    for name in sorted(names - _MODELOPT.keys()):
        raise _Lacking(f"ModelOpt's {name!r:.40}")
    bits = min((_MODELOPT[name][0] for name in names), default=16)
    return PublishedFormat("modelopt", bits, _sizes(s for n in names for s in _MODELOPT[n][1]))


_METHODS: Mapping[str, Callable[[Stated], PublishedFormat]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "bitsandbytes": _bitsandbytes,
    "modelopt": _modelopt,
}
