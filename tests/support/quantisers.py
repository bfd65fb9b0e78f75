"""Writes each published format, a bit field at a time, and says what weights it stands for.

Nothing here is shared with the readers. A quantiser takes a float32 [outputs, inputs] weight. It
gives its tensors, by the name that takes the place of "weight", and the weight that they hold.
"""

import json
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

GROUP = 32
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn


def words(codes, bits, order=None, word_bits=32):
    """Packs the last axis, lowest field first."""
    per_word = word_bits // bits
    values = np.pad(codes.numpy().astype(np.uint64), [(0, 0), (0, -codes.shape[1] % per_word)])
    packed = np.zeros((len(values), values.shape[1] // per_word), np.uint64)
    for field, column in enumerate(order or range(per_word)):
        packed |= values[:, column::per_word] << np.uint64(field * bits)
    return torch.from_numpy(packed.astype(f"u{word_bits // 8}").view(f"i{word_bits // 8}"))


def _grid(weight, height, width, groups=None):
    """Each block's largest magnitude, and a function that spreads a grid over the weight."""
    rows = torch.arange(weight.shape[0]) // (height or weight.shape[0])
    if groups is None:
        groups = torch.arange(weight.shape[1]) // (width or weight.shape[1])
    by_group = torch.stack([weight[:, groups == g].abs().amax(1) for g in groups.unique()], dim=1)
    largest = torch.stack([by_group[rows == r].amax(0) for r in rows.unique()])
    return largest.clamp(min=1e-4), lambda grid: grid.float()[rows][:, groups]


def _integers(weight, bits, group, symmetric, shuffled=False, dtype=torch.float16):
    """Unsigned codes, scales, zeros, each column's group, and the weight."""
    random, top = torch.Generator().manual_seed(weight.numel()), 2**bits - 1
    groups = torch.arange(weight.shape[1]) // (group or weight.shape[1])
    if shuffled:
        groups = groups[torch.randperm(len(groups), generator=random)]
    largest, spread = _grid(weight, 1, None, groups)
    scales = (largest / (top // 2)).to(dtype)
    zeros = torch.full(scales.shape, top // 2 + 1)
    if not symmetric:
        zeros += torch.randint(-2, 3, scales.shape, generator=random)
        zeros[0, 0], zeros[-1, -1] = 0, top
    codes = ((weight / spread(scales)).round() + spread(zeros)).clamp(0, top)
    return codes.long(), scales, zeros, groups.int(), (codes - spread(zeros)) * spread(scales)


def awq(weight):
    codes, scales, zeros, _, exact = _integers(weight, 4, GROUP, symmetric=False)
    pack = partial(words, bits=4, order=(0, 2, 4, 6, 1, 3, 5, 7))
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, exact


def gptq(weight, bits=4, group=GROUP, desc_act=False, version=1, word_bits=32):
    codes, scales, zeros, groups, exact = _integers(weight, bits, group, False, desc_act)
    stored_zeros = (zeros - int(version == 1)) % 2**bits
    tensors = {
        "qweight": words(codes, bits, word_bits=word_bits).T,
        "qzeros": words(stored_zeros.T, bits, word_bits=word_bits),
        "scales": scales.T,
        "g_idx": groups,
    }
    return tensors, exact


def packed(weight, bits=4, group=GROUP, symmetric=True, actorder=False, packed_zeros=True):
    found = _integers(weight, bits, group, symmetric, actorder, torch.bfloat16)
    codes, scales, zeros, groups, exact = found
    tensors = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if not symmetric:
        signed = (zeros - 2 ** (bits - 1)).to(torch.int8)
        tensors["weight_zero_point"] = words(zeros.T, bits).T if packed_zeros else signed
    return tensors | ({"weight_g_idx": groups} if actorder else {}), exact


def w8a8(weight):
    codes, scales, _, _, exact = _integers(weight, 8, None, True, dtype=torch.bfloat16)
    tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
    return tensors | {"input_scale": torch.ones(1), "input_zero_point": torch.zeros(1)}, exact


def _exponents(largest, top):
    exponents = (largest / top).log2().ceil()
    return (exponents + 127).to(torch.uint8), 2**exponents


def fp8(weight, block=(GROUP, GROUP), name="weight_scale_inv", stored=None, activations=None):
    """`stored` changes the scales' shape, or is the dtype that holds their exponents."""
    largest, spread = _grid(weight, *block)
    tensor = scales = largest / 448
    if isinstance(stored, torch.dtype):
        exponents, scales = _exponents(largest, 448)
        tensor = exponents.view(stored)
    elif stored:
        tensor = stored(scales)
    codes = (weight / spread(scales)).clamp(-448, 448).to(E4M3)
    spare = {activations: torch.tensor(0.5)} if activations else {}
    return {"weight": codes, name: tensor, **spare}, codes.float() * spread(scales)


def _nearest(values, table):
    return (values[..., None] - table).abs().argmin(-1)


def fp4(weight, writer="compressed-tensors"):
    largest, spread = _grid(weight, 1, 32 if writer == "mx" else 16)
    if writer == "mx":
        stored, scales = _exponents(largest, 6)
    else:
        overall = largest.max() / (448 * 6)
        stored = (largest / 6 / overall).clamp(2**-6, 448).to(E4M3)
        scales = stored.float() * overall
    codes = _nearest(weight / spread(scales), FP4)
    pairs = words(codes, 4, word_bits=8).view(torch.uint8)
    tensors = {"weight" if writer == "modelopt" else "weight_packed": pairs, "weight_scale": stored}
    if writer == "modelopt":
        tensors |= {"weight_scale_2": overall, "input_scale": torch.tensor(3.0)}
    elif writer != "mx":
        tensors |= {"weight_global_scale": 1 / overall[None], "input_global_scale": torch.ones(1)}
    return tensors, FP4[codes] * spread(scales)


def bitsandbytes(weight, kind="nf4", nested=True, storage=torch.uint8):
    table = torch.linspace(-1, 1, 16).pow(3) if kind == "nf4" else FP4 / 6
    blocks = torch.nn.functional.pad(weight.flatten(), (0, -weight.numel() % 64)).view(-1, 64)
    scales = blocks.abs().amax(1).clamp(min=1e-4)
    state = {"quant_type": kind, "blocksize": 64, "dtype": "bfloat16", "shape": [*weight.shape]}
    tensors = {"weight.absmax": scales, "weight.quant_map": table}
    if nested:
        offset, inner = float(scales.mean()), torch.linspace(-1, 1, 256)
        outer = torch.stack([part.abs().max() for part in (scales - offset).split(256)]) + 1e-6
        factors = outer[torch.arange(len(scales)) // 256]
        indices = _nearest((scales - offset) / factors, inner)
        scales = inner[indices] * factors + offset
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
        tensors["weight.absmax"] = indices.to(torch.uint8)
        tensors |= {"weight.nested_absmax": outer, "weight.nested_quant_map": inner}
    codes = _nearest(blocks / scales[:, None], table)
    pairs = (codes.view(-1, 2) @ torch.tensor([16, 1])).to(torch.uint8)
    tensors["weight"] = pairs.view(storage)[
        : math.ceil(weight.numel() / 2 / storage.itemsize), None
    ]
    text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    tensors[f"weight.quant_state.bitsandbytes__{kind}"] = text
    return tensors, (table[codes] * scales[:, None]).flatten()[: weight.numel()].view_as(weight)


def llm_int8(weight):
    largest = weight.abs().amax(1).clamp(min=1e-4)
    codes = (weight * 127 / largest[:, None]).round()
    layout = torch.tensor(0, dtype=torch.uint8)
    tensors = {"weight": codes.to(torch.int8), "SCB": largest, "weight_format": layout}
    return tensors, codes * largest[:, None] / 127


@dataclass(frozen=True)
class Format:
    quantise: Callable
    config: dict
    multiples: tuple[int, int] = (1, 1)  # that the outputs and the inputs must be

    def fits(self, shape):
        return all(size % step == 0 for size, step in zip(shape[-2:], self.multiples, strict=True))


def compressed(*schemes):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": s} for i, s in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
_FP8 = {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}
_BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}
_W4, _W8 = (compressed({"num_bits": bits, "group_size": GROUP}) for bits in (4, 8))
_ASYMMETRIC = compressed({"num_bits": 4, "group_size": GROUP, "symmetric": False})
_NVFP4 = compressed({"num_bits": 4, "group_size": 16, "type": "float"})
_whole = partial(fp8, block=(None, None), stored=torch.squeeze)
_rows = partial(fp8, block=(1, None), name="weight_scale")

FORMATS = {
    "awq": Format(awq, _AWQ, (8, 1)),
    "gptq": Format(gptq, _GPTQ),
    "gptq_desc_act": Format(partial(gptq, desc_act=True), _GPTQ | {"desc_act": True}),
    "gptq_v2": Format(partial(gptq, version=2), _GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq_8_bits": Format(partial(gptq, bits=8), _GPTQ | {"bits": 8}),
    "gptq_by_channel": Format(partial(gptq, group=None), _GPTQ | {"group_size": -1}),
    "gptq_in_int16": Format(partial(gptq, word_bits=16), _GPTQ),
    "auto_round": Format(
        gptq, _GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
    ),
    "w4a16": Format(packed, _W4),
    "w4a16_asym": Format(partial(packed, symmetric=False), _ASYMMETRIC),
    "w4a16_int8_zeros": Format(partial(packed, symmetric=False, packed_zeros=False), _W4),
    "w4a16_by_channel": Format(partial(packed, group=None, symmetric=False), _W4),
    "w4a16_actorder": Format(partial(packed, actorder=True), _W4),
    "w8a16": Format(partial(packed, bits=8, symmetric=False), _W8),
    "w8a8": Format(w8a8, compressed({"num_bits": 8})),
    "nvfp4": Format(fp4, _NVFP4, (1, 2)),
    "mxfp4": Format(partial(fp4, writer="mx"), _W4, (1, 2)),
    "fp8_by_block": Format(fp8, _FP8),
    "fp8_ue8m0": Format(partial(fp8, stored=torch.float8_e8m0fnu), _FP8),
    "mxfp8": Format(partial(fp8, block=(1, 32), name="weight_scale", stored=torch.uint8), _W8),
    "fp8_by_channel": Format(_rows, compressed({"num_bits": 8, "type": "float"})),
    "fp8_by_tensor": Format(
        partial(_whole, activations="activation_scale"), _FP8 | {"weight_block_size": None}
    ),
    "fp8_mistral": Format(
        partial(_whole, name="qscale_weight", activations="qscale_act"),
        {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"},
    ),
    "fbgemm_fp8": Format(_rows, {"quant_method": "fbgemm_fp8"}),
    "modelopt_fp8": Format(partial(_rows, stored=torch.flatten), _modelopt("FP8")),
    "modelopt_fp8_by_block": Format(
        partial(fp8, block=(128, 128), name="weight_scale", stored=lambda s: s[:, None, :, None]),
        _modelopt("fp8_pb_wo"),
    ),
    "modelopt_nvfp4": Format(partial(fp4, writer="modelopt"), _modelopt("NVFP4"), (1, 2)),
    "nf4": Format(bitsandbytes, _BNB),
    "nf4_plain_scales": Format(partial(bitsandbytes, nested=False), _BNB),
    "nf4_in_bfloat16": Format(partial(bitsandbytes, storage=torch.bfloat16), _BNB),
    "bitsandbytes_fp4": Format(partial(bitsandbytes, kind="fp4"), _BNB),
    "bitsandbytes_int8": Format(llm_int8, {"quant_method": "bitsandbytes", "load_in_8bit": True}),
}
# A config under which any of those with its groups and its version of GPTQ can be read.
MIXED = _GPTQ | {"dynamic": {"+:nvfp4": {"group_size": 16}}}


def quantised(name, weight, kind):
    """The tensors for the one called `name`, by their full names, and the weight that they hold.

    Stacked experts are quantised one by one, as they lie, and stacked again.
    """
    quantise = FORMATS[kind].quantise
    if weight.dim() == 2 or quantise is bitsandbytes:
        tensors, exact = quantise(weight.float())
    else:
        each, exacts = zip(*map(quantise, weight.float()), strict=True)
        tensors = {key: torch.stack([one[key] for one in each]) for key in each[0]}
        exact = torch.stack(exacts)

    def full(key):
        if key.startswith("weight"):
            return name + key.removeprefix("weight")
        return name.removesuffix("weight") + key if name.endswith("weight") else f"{name}_{key}"

    return {full(key): tensor.contiguous().clone() for key, tensor in tensors.items()}, exact


def is_linear(name, tensor):
    """Those that a quantiser would take, with the output layer and the routers."""
    return (tensor.dim() == 2 and name.endswith(".weight") and "emb" not in name) or (
        tensor.dim() == 3 and ".experts." in name
    )


def write_quantised(original, folder, kinds, chosen=is_linear, change=lambda tensors: tensors):
    """Two copies of a checkpoint: one quantised, and one with the floats that it stands for.

    The chosen tensors take turns at `kinds`, where None leaves one as it is. `change` first
    rearranges the quantised copy's tensors, and is undone by its `undo` if it has one.
    """
    kinds = [kinds] if isinstance(kinds, str) else kinds
    folders = [shutil.copytree(original, Path(folder) / name) for name in ("packed", "floats")]
    files = sorted(Path(original).glob("*.safetensors"))
    tensors = change({name: x for file in files for name, x in load_file(file).items()})
    stored, floats, turn = {}, dict(tensors), 0
    for name, tensor in sorted(tensors.items()):
        kind = None
        if chosen(name, tensor):
            kind, turn = kinds[turn % len(kinds)], turn + 1
        if kind and FORMATS[kind].fits(tensor.shape):
            own, floats[name] = quantised(name, tensor, kind)
            stored |= own
        else:
            stored[name] = tensor.contiguous()
    assert stored.keys() != tensors.keys()
    floats = getattr(change, "undo", dict)(floats)
    single = files[0].name if len(files) == 1 else "model.safetensors"
    for place, content in zip(folders, (stored, floats), strict=True):
        for old in place.glob("*.safetensors*"):
            old.unlink()
        save_file({n: x.contiguous() for n, x in content.items()}, place / single, {"format": "pt"})
    state_format(folders[0], FORMATS[kinds[0]].config if len(kinds) == 1 else MIXED)
    return folders


def state_format(folder, stated):
    hub = (folder / "config.json").exists()
    file, key = ("config.json", "quantization_config") if hub else ("params.json", "quantization")
    config = json.loads((folder / file).read_text())
    (folder / file).write_text(json.dumps(config | {key: stated}))
