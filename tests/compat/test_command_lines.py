import json

import pytest


@pytest.mark.parametrize(
    "flags",
    [
        "--async-scheduling",
        "--mm-encoder-tp-mode data",
        "--enable-expert-parallel",
        '--media-io-kwargs {"audio":{"sample_rate":16000}}',
        "--kv-cache-dtype auto",
        "--kv-cache-dtype fp8",
        "--pipeline-parallel-size 1",
        "--runner generate",
        "--task generate",
        "--nnodes 1",
        "--cudagraph-capture-sizes 1 2 4",
        "--speculative-config.method eagle --speculative-config.num_speculative_tokens 1",
        "--attention-backend FLASHINFER",
        "--load-format fastsafetensors",
    ],
)
def test_a_harmless_flag_is_named_once_as_having_no_effect(parsed, flags):
    result = parsed("model", *flags.split())

    [notice] = result.engine.notices()
    assert notice.startswith(flags.split()[0].partition(".")[0]) and "no effect" in notice


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--generation-config vllm", "generation_config", "vllm"),
        ("--tensor-parallel 4", "tensor_parallel_size", 4),
        ("--gpu_memory_util=0.5", "gpu_memory_utilization", 0.5),
        ("--device-memory-utilization 0.5", "gpu_memory_utilization", 0.5),
        ("--kv-cache-memory=2G", "kv_cache_memory_bytes", 2 << 30),
        ("--no-enable-prefix", "enable_prefix_caching", False),
        ("--enforce=false", "enforce_eager", False),
        ("-O3 -tp=2 -cc.mode=3 -ep", "tensor_parallel_size", 2),
        ("-q int8", "quantization", "int8"),
        ("--quantization awq", "quantization", "awq"),
        ("--hf-token --seed 1", "hf_token", None),
        ("--language-model-only", "image_limit", 0),
        ("--limit-mm.image.count 3 --limit-mm.image.width 512", "image_limit", 3),
        (
            "--hf_overrides.a_b.c=x --hf-overrides.a_b.d 1k",
            "hf_overrides",
            {"a_b": {"c": "x", "d": 1000}},
        ),
        ("--hf-overrides.a+ x,y --hf-overrides.a+ z", "hf_overrides", {"a": ["x", "y", "z"]}),
        ("--mm-processor-kwargs.split False", "mm_processor_kwargs", {"split": False}),
        ("--tokenizer=a_b.c=d", "tokenizer", "a_b.c=d"),
    ],
)
def test_abbreviations_short_flags_and_dotted_keys(parsed, flags, name, value):
    assert getattr(parsed("model", *flags.split()).engine, name) == value


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--max-model-length 5", ["Did you mean --max-model-len?"]),
        ("--async-schedulling", ["Did you mean --async-scheduling?"]),
        ("--tp 2", ["Did you mean -tp?"]),
        ("-revision main", ["Did you mean --revision?"]),
        ("--max-num 5", ["ambiguous", "--max-num-seqs", "--max-num-batched-tokens"]),
        ("--omni", ["--omni is not a flag.\n"]),
        ("--enforce-eager=maybe", ["true or false"]),
        ("--limit-mm-per-prompt.image", ["needs a value"]),
        ("--max-model-len.a 1", ["--max-model-len", "whole number"]),
        ("--runner pooling", ["--runner", "embeddings", "Leave it out"]),
        ("--lora-modules /a /b", ["--lora-modules", "name=path"]),
        ("--default-mm-loras.image /a", ["--default-mm-loras", "--lora-modules"]),
        ("--logprobs-mode processed_logprobs", ["--logprobs-mode", "before penalties"]),
        ("--nnodes 2", ["--nnodes", "ray"]),
        ("--headless", ["--headless", "load balancer"]),
        ("--uds /run/socket", ["--uds", "--port"]),
        ("--media-io-kwargs.image.rgba_background_color [0,0]", ["[R, G, B]"]),
        ("--media-io-kwargs.image.image_mode RGBA", ["image_mode", "[R, G, B]"]),
    ],
)
def test_a_flag_that_cannot_be_served_gets_a_short_remedy(parsed, flags, said):
    result = parsed("model", *flags.split())

    assert result.status and result.engine is None
    assert all(text in result.error for text in said) and len(result.error) < 500, result.error


def test_a_config_file_takes_the_same_names(parsed, tmp_path):
    file = tmp_path / "serve.yaml"
    settings = {"async-scheduling": True, "tensor-parallel": 2, "compilation-config": {"mode": 3}}
    file.write_text(json.dumps({**settings, "hf-overrides.text_config.rope_theta": 5}))

    engine = parsed("--config", str(file)).engine

    assert engine.tensor_parallel_size == 2 and len(engine.notices()) == 2
    assert engine.hf_overrides == {"text_config": {"rope_theta": 5}}
    file.write_text("runner: pooling")
    assert "embeddings" in parsed("--config", str(file)).error


def test_a_token_is_not_shown(parsed):
    engine = parsed("--hf-token", "hf_mine").engine

    assert engine.hf_token == "hf_mine" and "hf_mine" not in repr(engine)
