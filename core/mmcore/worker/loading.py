"""Builds the model from a checkpoint's weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial

import torch

from mmcore.args import EngineArgs
from mmcore.checkpoint.adaptable import AdaptableLayers
from mmcore.checkpoint.quantised.catalogue import Catalogue
from mmcore.checkpoint.quantization import QuantizationConfig, choose_quantization
from mmcore.checkpoint.shards import Ranks
from mmcore.checkpoint.sources import open_tensors
from mmcore.family import Family
from mmcore.layers import Model, Weights
from mmcore.log import logger
from mmcore.machine import available_memory
from mmcore.worker.calibration import calibrate
from mmcore.worker.device import Device
from mmcore.worker.drafting.head_checks import drop_unusable_head
from mmcore.worker.finite_weights import CheckedTensors
from mmcore.worker.weight_cache.folders import Entry, cache_root
from mmcore.worker.weight_cache.keys import code_digest, digest, source_digest
from mmcore.worker.weight_cache.store import CachedMatrices
from mmcore.worker.weight_cache.trials import Trials
from mmcore.worker.weight_sizes import WeightSizes

_SLOW_TRIALS_BYTES = 64 << 20  # with smaller weights, running the trials is as quick as recalling


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    quantization: str | None  # its name
    weight_bytes: int  # about one rank's share
    faults: dict[str, str]  # as in `CheckedTensors`
    trials: Trials  # what earlier starts of this model found
    advise: Callable[[int], str]  # how to fit the weights in so many bytes
    store: CachedMatrices | None = None


def load_model(
    args: EngineArgs, family: Family, device: Device, adaptable: AdaptableLayers | None = None
) -> LoadedModel:
    kernels, dtype = device.kernels, device.dtype
    quantization = choose_quantization(family.checkpoint, args.quantization)
    precision = str(dtype).removeprefix("torch.")
    precision += f" with {quantization.name} weights" if quantization.name else ""
    logger.info(
        "Loading %s (%s) in %s; back end: %s.",
        *(family.checkpoint.name, family.claim.family, precision, kernels.description),
    )
    tensors = CheckedTensors(open_tensors(family.checkpoint, family.claim.weights_file), dtype)
    catalogue = Catalogue.of(tensors, quantization.published)
    published = {name: one.nbytes for name, one in catalogue.weights.items()} if catalogue else {}
    floats, ranks = catalogue.floats if catalogue else tensors.shapes or {}, device.group or Ranks()
    sizes = WeightSizes.of(
        floats, published, family.claim.decoder, ranks.size, device.kind == "cpu"
    )
    no_bfloat16 = device.kind == "cuda" and torch.cuda.get_device_capability()[0] < 8
    half = "float16" if no_bfloat16 else "bfloat16"
    sizes = replace(sizes, half=half, quantised_speed=kernels.quantised_speed)
    sizes.check_fit(dtype, quantization, device.usable_memory(1.0))

    def build(adaptable: AdaptableLayers | None = None, *, head: bool = False) -> Model:
        common = tensors, kernels, dtype, ranks, quantization
        return family.build_model(
            Weights(*common, _adaptable=adaptable, _catalogue=catalogue, wants_draft_head=head)
        )

    weight_bytes, entry, store = sizes.bytes_in(dtype, quantization), None, None
    if quantization.schemes or (device.kind == "cpu" and weight_bytes >= _SLOW_TRIALS_BYTES):
        entry = _cache_entry(family, device, quantization, adaptable is not None)
    if entry:
        files = family.checkpoint.weight_files(family.claim.weights_file)
        # The weights take memory twice: as they are used, and as the new files' pages.
        crowded = sum(file.stat().st_size for file in files) + 2 * weight_bytes > available_memory()
        crowding = files if crowded else ()
        store = CachedMatrices(entry, kernels.device, tensors.faults, published, crowding)
    calibrated = set(quantization.schemes.values()) & set(kernels._calibrated_schemes)
    if calibrated and family.checkpoint.load_format != "dummy":
        kernels._calibration = calibrate(family, device, entry, build)
    kernels._store = store
    try:
        model = build(adaptable, head="mtp" in args._speculation.sources)
    finally:
        kernels._store = kernels._calibration = None
    drop_unusable_head(model, tensors.faults, device.all_gather)
    if store:
        store.finish()
    # On a GPU the trials are quick, and they compile the kernels.
    trials = Trials(entry if device.kind == "cpu" else None, _settings(args))
    advise = partial(sizes.advice, dtype, quantization)
    name = quantization.name
    return LoadedModel(model, name, weight_bytes, tensors.faults, trials, advise, store)


def _cache_entry(
    family: Family, device: Device, quantization: QuantizationConfig, with_adapters: bool
) -> Entry | None:
    """Unless the weights are quantised as they load, it holds only trials and the drafts' copy."""
    checkpoint, root, rank_info = family.checkpoint, cache_root(), device.rank_info
    if not root or checkpoint.load_format == "dummy":
        return None
    card = torch.cuda.get_device_capability() if device.kind == "cuda" else None
    variant = (
        *(quantization.name, device.dtype, device.kernels.description, card),
        *(rank_info.rank, rank_info.size, with_adapters),  # adapters change how gates are packed
    )
    source = source_digest(checkpoint, checkpoint.weight_files(family.claim.weights_file))
    stamp = digest(variant, source, code_digest(family.plugin_modules))
    name = checkpoint.name if checkpoint.on_hub else checkpoint.folder.name
    label = f"{name}-{quantization.name or 'drafts'}"
    return Entry(root, label, checkpoint.folder, variant, stamp, quiet=not quantization.schemes)


def _settings(args: EngineArgs) -> object:
    """Beside the checkpoint and the code, all that may change what a trial step does."""
    ignored = "model", "hf_token", "seed"
    flags = [(f.name, getattr(args, f.name)) for f in fields(args) if f.name not in ignored]
    return flags, torch.get_num_threads()
