"""Which settings give a model's layers the CPU's integer products and attention."""

import pytest

from mmcore import LLM
from mmcore.testing import read_golden
from mmcore_kernels.cpu.int16 import Int16Panels
from mmcore_kernels.cpu.kernels import CpuKernels
from mmcore_kernels.cpu.library import load_library
from support.chats import greedy
from support.gpu_goldens import PLUGINS, VARIED


@pytest.mark.parametrize(
    ("dtype", "quantization"), [("bfloat16", None), ("bfloat16", "int8"), ("float16", None)]
)
def test_only_bfloat16_is_rewritten_and_only_a_quantised_tower_attends_in_8_bits(
    dtype, quantization, monkeypatch
):
    golden, kinds, in_8_bits = PLUGINS / VARIED["qwen2_vl"], set(), set()
    llm = LLM(str(golden.parent), dtype=dtype, quantization=quantization, enforce_eager=True)
    linear, attend = CpuKernels.linear, CpuKernels.packed_attention

    def watched_linear(self, x, matrix, **options):
        kinds.add(type(matrix))
        return linear(self, x, matrix, **options)

    def watched_attention(self, queries, keys, values, packing, scale):
        in_8_bits.add(packing.in_8_bits)
        return attend(self, queries, keys, values, packing, scale)

    monkeypatch.setattr(CpuKernels, "linear", watched_linear)
    monkeypatch.setattr(CpuKernels, "packed_attention", watched_attention)
    llm.chat([case["messages"] for case in read_golden(golden)], greedy(1), use_tqdm=False)

    plain = dtype == "bfloat16" and not quantization
    assert (Int16Panels in kinds) == (plain and load_library().prefers_int16)
    assert in_8_bits == {bool(quantization)}
