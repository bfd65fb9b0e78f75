"""The estimate of the weights' memory, and the quantisation that an error advises."""

import math
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mmcore import LLM, StartupError
from mmcore.checkpoint.quantization import QUANTIZATIONS
from mmcore.worker import startup, step_size
from mmcore.worker.device import Device
from mmcore.worker.profile import Profile
from mmcore.worker.weight_sizes import WeightSizes
from mmcore_kernels import Kernels
from support import checkpoints

GIB = 1 << 30
TEXT = SimpleNamespace(vocab_size=131072, width=5120, tied_embeddings=False)
# Pixtral-12B's weights, with each layer's as one matrix.
PIXTRAL = {
    "language_model.model.embed_tokens.weight": (131072, 5120),
    "language_model.lm_head.weight": (131072, 5120),
    **{f"language_model.model.layers.{n}.all.weight": (53248, 5120) for n in range(40)},
    **{f"vision_tower.transformer.layers.{n}.all.weight": (16384, 1024) for n in range(24)},
}


def refusal(gibibytes, flag=None, dtype=torch.bfloat16, on_cpu=False, shapes=PIXTRAL, packed=None):
    sizes = WeightSizes.of(shapes, packed or {}, TEXT, 1, on_cpu)
    with pytest.raises(StartupError) as raised:
        sizes.check_fit(dtype, QUANTIZATIONS[flag], int(gibibytes * GIB))
    return str(raised.value)


@pytest.mark.parametrize(
    ("free", "options", "advice"),
    [
        (22, {}, "need 23.56 GiB.* use --quantization int8 "),
        (14, {}, "use --quantization int4 "),  # int8's weights alone would fit
        (9, {}, "use --quantization int4 "),
        (11, {"flag": "int8"}, "use --quantization int4 "),
        (7, {}, "use a larger --tensor-parallel-size: even with --quantization int4 "),
        (7, {"on_cpu": True}, "use a smaller model: even with --quantization int4 "),
        (7, {"on_cpu": True, "flag": "int4"}, r"use a smaller model\.$"),
        (40, {"dtype": torch.float32}, r"use --dtype bfloat16 \("),
        (22, {"dtype": torch.float32}, "use --dtype bfloat16 --quantization int8 "),
    ],
)
def test_the_most_exact_setting_that_fits_is_named(free, options, advice):
    assert re.search(advice, refusal(free, **options))


def test_the_advice_suits_a_card_with_no_bfloat16_and_slow_quantised_weights():
    sizes = WeightSizes.of(PIXTRAL, {}, TEXT, 1, False)
    sizes = replace(sizes, half="float16", quantised_speed="they are slow")

    roomy, tight = (sizes.advice(torch.float32, QUANTIZATIONS[None], n * GIB) for n in (40, 22))

    assert re.fullmatch(r"use --dtype float16 \(about .* of weights\)", roomy)
    assert re.fullmatch(
        r"use --dtype float16 --quantization int8 .*back end they are slow\)", tight
    )


def test_a_published_format_counts_at_its_stored_size_and_is_not_quantised_again():
    floats = {name: shape for name, shape in PIXTRAL.items() if "model.layers" not in name}

    message = refusal(8, shapes=floats, packed={"layers": 6 * GIB})

    assert "need 9.25 GiB" in message and "--quantization" not in message


def test_ranks_share_the_decoder_but_each_has_the_tower():
    sizes = WeightSizes.of(PIXTRAL, {}, TEXT, 2, False)

    assert sizes.bytes_in(torch.bfloat16, QUANTIZATIONS[None]) / GIB == (23.5625 - 0.75) / 2 + 0.75


@pytest.mark.parametrize("flag", [None, "int8", "int4"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_estimate_is_close_to_what_is_packed(tmp_path, monkeypatch, flag, tied):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    folder = checkpoints.write_text_model(tmp_path, tie_word_embeddings=tied, **sizes)
    packed, loaded, pack, load = [], [], Kernels.pack, startup.load_model
    monkeypatch.setattr(Kernels, "pack", lambda *a, **k: packed.append(pack(*a, **k)) or packed[-1])
    monkeypatch.setattr(startup, "load_model", lambda *a: loaded.append(load(*a)) or loaded[-1])

    LLM(folder, quantization=flag, enforce_eager=True)

    kept = packed[len(packed) // 2 :] if flag == "int4" else packed  # after a rough copy
    tensors = [x for matrix in kept for x in vars(matrix).values() if torch.is_tensor(x)]
    assert math.isclose(loaded[0].weight_bytes, sum(x.nbytes for x in tensors), rel_tol=0.06)


def test_the_advice_is_also_given_if_the_weights_fit_but_a_step_does_not(text_model, monkeypatch):
    monkeypatch.setattr(Device, "usable_memory", lambda self, share: GIB if share == 1 else 10_000)
    monkeypatch.setattr(step_size, "profile", lambda *a, **k: Profile(10_000, 1000))

    with pytest.raises(StartupError, match=r"No memory is left.*use --quantization int8"):
        LLM(text_model)
