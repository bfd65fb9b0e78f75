"""Triton chooses its interpreter as it is imported, so these run in processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

PLUGINS = Path(__file__).parents[2] / "plugins"
CHAT = """
import json, sys
from mmcore import LLM, SamplingParams

folder, messages, tokens = json.load(sys.stdin)
llm = LLM(
    folder, device="cpu", dtype="float32", attention_backend="triton", max_num_seqs=2,
    max_num_batched_tokens=512,
)
params = SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, ignore_eos=True)
[result] = llm.chat(messages, params)
[output] = result.outputs
logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs)]
print(json.dumps([output.token_ids, logprobs, "mmcore_kernels.cuda.attention" in sys.modules]))
"""
ADAPTED = """
import pathlib, sys
from mmcore import LLM
from support.adapters import check_cases
from support.gpu_adapted import quantised_model_and_cases

folder, cases = quantised_model_and_cases(pathlib.Path(sys.argv[1]))
llm = LLM(
    folder, device="cpu", dtype="float32", attention_backend="triton", max_num_seqs=6,
    max_num_batched_tokens=512, enable_lora=True,
)
check_cases(llm, cases, tolerance=0.002)
assert "mmcore_kernels.cuda.low_rank" in sys.modules
"""
QUANTISED = ["quantised", "fp8", "low_rank"]


def interpreted(*arguments, stdin="", **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        input=stdin,
        env=os.environ | {"TRITON_INTERPRET": "1", **environment},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


@pytest.mark.parametrize(
    ("files", "bfloat16"),
    [
        pytest.param(["kernels"], False, id="dense"),
        pytest.param(["torch_attention"], False, id="torch-and-tma", marks=pytest.mark.slow),
        pytest.param(
            ["kernels", "torch_attention"], True, id="dense-bfloat16", marks=pytest.mark.slow
        ),
        pytest.param(QUANTISED, False, id="quantised"),
        pytest.param(QUANTISED, True, id="quantised-bfloat16", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_equals_its_reference(files, bfloat16):
    tests = [Path(__file__).with_name(f"test_cuda_{name}.py") for name in files]
    options = "--noconftest", "-q", "-p", "no:cacheprovider"

    report = interpreted("-m", "pytest", *options, *tests, INTERPRET_BFLOAT16=str(int(bfloat16)))

    assert "skipped" not in report.splitlines()[-1]


def test_a_sample_of_torchs_attention_and_tma_equals_the_reference():
    tests = Path(__file__).with_name("test_cuda_torch_attention.py")
    sample = "probe or (among_decoding_rows and 128) or cost_enough or (tma_loads and 104)"

    report = interpreted(
        "-m", "pytest", "--noconftest", "-q", "-p", "no:cacheprovider", "-k", sample, tests
    )

    assert "skipped" not in report.splitlines()[-1]


@pytest.mark.slow
def test_a_quantised_model_and_its_adapters_pass_through_triton(tmp_path):
    interpreted("-c", ADAPTED, tmp_path, PYTHONPATH=str(Path(__file__).parents[1]))


def assert_answers(folder, messages, token_ids, logprobs):
    printed = interpreted("-c", CHAT, stdin=json.dumps([str(folder), messages, len(token_ids)]))
    our_ids, our_logprobs, used_triton = json.loads(printed.splitlines()[-1])
    assert used_triton
    assert our_ids == token_ids
    assert our_logprobs == pytest.approx(logprobs, abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize(
    "golden",
    [
        "llava_next/tests/data/golden.json",
        "mllama/tests/data/tiny/golden_meta_rule.json",
        "phi3v/tests/data/tiny/golden.json",
        "pixtral/tests/data/hf/golden.json",
        "qwen3_vl/tests/data/tiny/golden.json",
    ],
    ids=lambda path: path.partition("/")[0],
)
def test_a_golden_passes_through_triton(golden):
    from mmcore.testing import read_golden

    [case] = [case for case in read_golden(PLUGINS / golden) if case["name"] == "tiny_23x17"]

    assert_answers(
        (PLUGINS / golden).parent,
        case["messages"],
        case["output_token_ids"],
        case["output_logprobs"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_5_moe", "qwen3_vl_moe", "gemma3", "gemma4_small", "gemma4_experts"]
)
def test_experts_recurrent_layers_and_two_way_images_pass_through_triton(family, tmp_path):
    from support.gpu_goldens import checkpoint_and_cases

    folder, (_, case) = checkpoint_and_cases(family, tmp_path, few=True)

    assert_answers(
        folder, case["messages"], case["output_token_ids"][:3], case["output_logprobs"][:3]
    )


@pytest.mark.slow
def test_smolvlm_equals_transformers_through_triton(vision_model):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from mmcore.testing import transformers_answer
    from support.chats import image_part, user
    from support.reference import processed

    image = PLUGINS / "mllama/tests/images/tiny_23x17.png"
    chat = [user(image_part(image.read_bytes()), "Describe this.")]
    inputs = processed(AutoProcessor.from_pretrained(vision_model, backend="pil"), chat)
    ids, logprobs = transformers_answer(
        AutoModelForImageTextToText.from_pretrained(vision_model), inputs, 6
    )

    assert_answers(vision_model, chat, ids, logprobs)
