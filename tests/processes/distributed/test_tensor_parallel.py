import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from mmcore import LLM, StartupError
from mmcore.checkpoint.shards import Ranks
from mmcore.checkpoint.sources import open_tensors
from mmcore.layers import Weights
from mmcore.step import Piece
from mmcore.testing import read_golden, transformers_answer
from mmcore.worker.encoder_parallel import assign_pieces
from mmcore_kernels.reference import ReferenceKernels
from support.chats import greedy, logprobs_of, photo, picture, user
from support.checkpoints import write_text_model, write_vision_model
from support.families import assert_goldens_pass, claimed
from support.reference import processed
from support.serving import serving, wait_until

PLUGINS = Path(__file__).parents[3] / "plugins"
GOLDENS = sorted(
    p.parent for p in PLUGINS.glob("*/tests/data/**/golden*.json") if "rope" not in p.name
)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    "folder", GOLDENS, ids=lambda p: f"{p.relative_to(PLUGINS).parts[0]}-{p.name}"
)
def test_goldens(folder, size):
    cases = [case for file in sorted(folder.glob("golden*.json")) for case in read_golden(file)]

    with serving(str(folder), "--dtype", "float32", "-tp", str(size)) as server:
        assert server.http.get("/version").json()["graphs"]["decode"] == "captured"
        assert_goldens_pass(server, cases)


def test_mistral_from_a_plain_script(tmp_path):
    """One KV head is replicated; the vocabulary and the MLP do not divide evenly."""
    changes = {
        "num_key_value_heads": 1,
        "vocab_size": 385,
        "intermediate_size": 101,
        "sliding_window": 20,
    }
    folder = write_text_model(tmp_path, "Mistral", tie_word_embeddings=True, **changes)
    prompt = [*range(150, 230), 384]
    ids, _ = transformers_answer(
        AutoModelForCausalLM.from_pretrained(folder), {"input_ids": torch.tensor([prompt])}, 12
    )
    (tmp_path / "script.py").write_text(f"""
from mmcore import LLM, SamplingParams
llm = LLM({folder!r}, dtype="float32", tensor_parallel_size=2, disable_custom_all_reduce=True)
params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
print(llm.generate([{prompt}], params)[0].outputs[0].token_ids)
""")

    assert (
        subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True, timeout=200)
        == f"{ids}\n"
    )


def assert_equals_transformers(name, size, chats, tokens, tolerance):
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(name, backend="pil")
    results = LLM(name, dtype="float32", tensor_parallel_size=size).chat(
        chats, greedy(tokens, logprobs=0, prompt_logprobs=0)
    )
    for chat, result in zip(chats, results, strict=True):
        ids, logprobs = transformers_answer(model, processed(processor, chat), tokens)
        assert result.outputs[0].token_ids == ids
        assert logprobs_of(result.outputs[0]) == pytest.approx(logprobs, abs=tolerance)


def test_a_tower_whose_heads_do_not_divide_is_replicated(tmp_path):
    text = {"num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True}
    folder = write_vision_model(tmp_path, text, num_attention_heads=16, hidden_size=64)

    assert_equals_transformers(folder, 3, [[user(picture(1), "fox")], [user("dog")]], 10, 2e-4)


@pytest.mark.slow
def test_real_weights_on_three_ranks():
    chat = [user(photo("coffee.png").crop((0, 130, 600, 278)), "Describe this photo.")]

    assert_equals_transformers("HuggingFaceTB/SmolVLM-256M-Instruct", 3, [chat], 16, 2e-3)


def test_a_size_that_cannot_work_is_refused_before_loading(text_model):
    with pytest.raises(StartupError, match=r"6 heads and 2 KV heads.*from 1, 2, 6\."):
        claimed(text_model, tensor_parallel_size=3)


def test_a_rank_reads_only_its_shard(text_model):
    family, ranks, read = claimed(text_model), Ranks(), []
    ranks.rank, ranks.size = 1, 2
    source = open_tensors(family.checkpoint)
    original = source.read
    source.read = lambda *arguments: read.append(original(*arguments)) or read[-1]

    family.build_model(Weights(source, ReferenceKernels(torch.device("cpu")), torch.float32, ranks))

    stored = sum(shape[0] * shape[1] for shape in source.shapes.values() if len(shape) == 2)
    assert sum(tensor.numel() for tensor in read if tensor.dim() == 2) == stored // 2


def test_pieces_are_dealt_by_cost():
    pieces = [
        Piece(name.encode(), None, cost, 1) for name, cost in zip("abcd", [1, 5, 2, 2], strict=True)
    ]

    assert assign_pieces(pieces, 2) == {b"b": 0, b"c": 1, b"d": 1, b"a": 1}


def test_ranks_stay_in_step_through_aborts_sampling_and_a_failing_request(
    vision_model, llm, sabotage
):
    chats = [[user(picture(seed), f"fox {seed}")] for seed in range(4)]
    sampling = {"temperature": 0.8, "seed": 5, "repetition_penalty": 1.3}
    expected = [result.outputs[0].token_ids for result in llm.chat(chats, greedy(30, **sampling))]
    environment = sabotage("""
from mmcore.processes import local_engine
before(local_engine.EngineCore, "step", lambda core: setattr(core, "_overlap", True))
before(Decoder, "embed", lambda self, ids: len(ids) > 99 and 1 / (383 not in ids.tolist()))
""")

    with (
        serving(vision_model, "--dtype", "float32", "-tp", "2", env=environment) as server,
        ThreadPoolExecutor(5) as pool,
    ):
        abandoned = {"prompt": "fox", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=abandoned) as reply:
            lines = reply.iter_lines()
            next(lines)
            replies = pool.map(lambda chat: server.chat(chat, max_tokens=30, **sampling), chats)
        tokens = [reply.json()["choices"][0]["token_ids"] for reply in replies]
        poisoned = server.post("/v1/completions", prompt=[383] * 120, max_tokens=1)

        assert tokens == expected
        assert (poisoned.status_code, "ZeroDivisionError" in poisoned.text) == (500, True)
        assert (
            server.chat(chats[0], max_tokens=30, **sampling).json()["choices"][0]["token_ids"]
            == expected[0]
        )
        assert server.http.get("/version").json()["restarts"] == 0
        wait_until(lambda: server.http.get("/load").json()["kv_blocks"] == 0)
