"""Which formats a model's matrices are read from, and which they are quantised to as they load."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal

from mmcore.checkpoint.files import Checkpoint
from mmcore.checkpoint.quantised.config import PublishedFormat, published_format
from mmcore.compat.table import IDLE_VALUES
from mmcore.errors import StartupError
from mmcore.log import logger

if TYPE_CHECKING:
    from mmcore_kernels import QuantScheme

# "head" is the decoder's output layer. Projectors and patch embeddings are among the "other".
Component = Literal["decoder", "head", "tower", "other"]


@dataclass(frozen=True)
class QuantizationConfig:
    # What each component's matrices are quantised to. One that is not listed stays as it is stored.
    schemes: Mapping[Component, QuantScheme] = field(default_factory=dict)
    published: PublishedFormat | None = None  # how the checkpoint stores its quantised layers
    name: str | None = None  # as the log and /version give it


# By the value of --quantization.
QUANTIZATIONS: Mapping[str | None, QuantizationConfig] = {
    None: QuantizationConfig(),
    "int8": QuantizationConfig(
        schemes={"decoder": "int8_fine", "head": "int8_fine", "tower": "int8_coarse"},
        name="int8",
    ),
    "int4": QuantizationConfig(
        schemes={"decoder": "int4", "head": "int4_if_calibrated", "tower": "int8_coarse"},
        name="int4",
    ),
}


# The values of vLLM's --quantization that agree with each quant_method, as patterns.
_AGREEING = {
    "fp8": "fp8* ptpc_fp8 mxfp8",
    "fbgemm_fp8": "fbgemm_fp8 fp8*",
    "compressed-tensors": "compressed-tensors compressed_tensors",
    "awq": "awq awq_* auto_awq cpu_awq moe_wna16 ipex",
    "gptq": "gptq gptq_marlin gptq_bitblas auto_gptq cpu_gptq marlin moe_wna16 ipex",
    "auto-round": "auto-round auto_round inc",
    "bitsandbytes": "bitsandbytes",
    "modelopt": "modelopt* petit_nvfp4",
}


def choose_quantization(
    checkpoint: Checkpoint, flag: str | None, *, quiet: bool = True
) -> QuantizationConfig:
    """Reads only the config, so the frontend can refuse a checkpoint before it is downloaded."""
    published = published_format(checkpoint)
    if flag not in QUANTIZATIONS:
        _check_flag(checkpoint, str(flag), published, quiet)
        flag = None
    if published is None:
        return QUANTIZATIONS[flag]
    if checkpoint.load_format == "dummy":  # random weights of about the same size and speed
        return QUANTIZATIONS[flag or {4: "int4", 8: "int8"}.get(published.bits)]
    name = f"{published.method} and {flag}" if flag else published.method
    return replace(QUANTIZATIONS[flag], published=published, name=name)


def _check_flag(
    checkpoint: Checkpoint, flag: str, published: PublishedFormat | None, quiet: bool
) -> None:
    def matches(patterns: Iterable[str]) -> bool:
        return any(fnmatchcase(flag.lower(), pattern) for pattern in patterns)

    if published:
        if not matches(_AGREEING[published.method].split()):
            raise StartupError(
                f"--quantization is {flag!r}, but {checkpoint.name} is quantised with "
                f"{published.method}. Leave the flag out: the format is found from the checkpoint."
            )
    elif not matches((idle := IDLE_VALUES["quantization"]).kinds):
        raise StartupError(
            f"--quantization is {flag!r}, but {checkpoint.name} is not quantised. Choose from int8 "
            f"and int4, which quantise it as it loads, or name a checkpoint that is quantised."
        )
    elif not quiet:
        logger.info("--quantization has no effect: %s.", idle.reason)
