"""The engine drafts with Qwen3.5's multi-token head."""

import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mmcore import LLM, SamplingParams
from mmcore.worker.drafting.head import HeadDrafter
from qwen3_5_checkpoints import write_checkpoint
from speculation.comparing import (
    PLAIN,
    answers,
    answers_from_drafts,
    forcing,
    scheduler_of,
    served_counts,
)
from speculation.head_reference import HeadReference
from support.adapters import write_adapter
from support.chats import greedy, picture, user
from support.quantisers import is_linear, write_quantised
from support.scaffolded import checked_here
from support.serving import serving

pytestmark = pytest.mark.usefixtures("same_bits_in_any_batch")

IMAGE = picture(1, (96, 80))
CHATS = [[user("the quick brown fox " * 4, IMAGE, "What is this?")], [user("a lazy dog")]]
SEEDED = SamplingParams(temperature=0.6, seed=3, max_tokens=40, ignore_eos=True, logprobs=2)
QUERIES = "mtp.layers.0.self_attn.q_proj.weight"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        kind: write_checkpoint(tmp_path_factory.mktemp(kind), head=True, experts=kind == "experts")
        for kind in ("dense", "experts")
    }


def engine(folder, **settings):
    return LLM(folder, **{"dtype": "float32", "max_num_seqs": 16, "max_model_len": 256, **settings})


def sources_of(llm):
    return llm._frontend.worker_info.draft_sources


@pytest.fixture
def guesses(monkeypatch):
    """For each of the head's guesses: the request's tokens, the drafts so far, and the logits."""
    seen, logits = [], HeadDrafter.logits

    def watched(drafter, chunks, drafts):
        result = logits(drafter, chunks, drafts)
        for chunk, own, row in zip(chunks, drafts, result, strict=True):
            seen.append((list(chunk.sampling.tokens), list(own), row.clone()))
        return result

    monkeypatch.setattr(HeadDrafter, "logits", watched)
    return seen


def assert_as_vllm_defines(folder, results, guesses):
    reference, checked = HeadReference(folder), 0
    pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(
        IMAGE, return_tensors="pt"
    )
    for result in results:
        ids = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        has_image = reference.model.config.image_token_id in ids
        states = reference.decoder_states(ids, **(pixels if has_image else {}))
        for tokens, drafts, logits in guesses:
            if tokens == ids[: len(tokens)]:
                expected = reference.logits(states, len(tokens), drafts)
                torch.testing.assert_close(logits, expected, atol=5e-5, rtol=0)
                checked += 1
    assert checked == len(guesses) > 20


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("experts", {}),
        ("dense", {"max_num_batched_tokens": 13, "enforce_eager": True}),
        pytest.param("dense", {"max_num_batched_tokens": 7}, marks=slow),
    ],
    ids=str,
)
def test_every_guess_is_the_one_that_vllm_defines(folders, guesses, caplog, kind, settings):
    """Small steps end inside the image. The second time, the prompt is in the prefix cache."""
    llm = engine(folders[kind], **forcing(["mtp"]), **settings)

    results = llm.chat(CHATS, greedy(16), use_tqdm=False)
    again = llm.chat(CHATS, greedy(16), use_tqdm=False)

    assert_as_vllm_defines(folders[kind], results, guesses)
    assert again[0].num_cached_tokens and max(len(drafts) for _, drafts, _ in guesses) == 2
    assert 0 < (counts := scheduler_of(llm).drafts).accepted_tokens < counts.draft_tokens
    assert "eagerly" not in caplog.text


def test_it_catches_up_with_drafts_from_other_sources(folders, guesses, monkeypatch):
    """Here every second draft is another's, and every third step drafts nothing."""
    llm = engine(folders["dense"], **forcing(["mtp"], num_speculative_tokens=4))
    watched, able = HeadDrafter.logits, HeadDrafter.can_draft

    def sometimes(drafter, chunks, drafts):
        if len(drafts[0]) % 2:
            return watched(drafter, chunks, drafts)
        return torch.eye(384)[[65] * len(chunks)]

    def can_draft(drafter, chunks, drafts):
        return [
            a and c.stop % 3 > 0 for a, c in zip(able(drafter, chunks, drafts), chunks, strict=True)
        ]

    monkeypatch.setattr(HeadDrafter, "logits", sometimes)
    monkeypatch.setattr(HeadDrafter, "can_draft", can_draft)

    assert_as_vllm_defines(folders["dense"], llm.chat(CHATS, greedy(24), use_tqdm=False), guesses)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("dense", {"dtype": "bfloat16"}),
        pytest.param("experts", {}, marks=slow),
        pytest.param("dense", {"quantization": "int8"}, marks=slow),
        pytest.param("experts", {"quantization": "int4", "dtype": "bfloat16"}, marks=slow),
        pytest.param("dense", {"dtype": "float16", "enforce_eager": True}, marks=slow),
    ],
    ids=str,
)
def test_the_head_changes_no_answer(folders, kind, settings):
    plain, drafting = (engine(folders[kind], **settings, **own) for own in (PLAIN, forcing("mtp")))

    for params in (greedy(40, logprobs=2), SEEDED):
        assert answers_from_drafts(drafting, CHATS, params) == answers(plain, CHATS, params)
    layers = [len(llm._frontend.worker_info.capacity.groups[0].layers) for llm in (plain, drafting)]
    assert layers == [1, 2]


@slow
@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_two_ranks_accept_the_heads_drafts(folders, kind):
    replies, accepted = [], []
    for config in ("none", '{"method": ["mtp"], "adaptive": false}'):
        with serving(str(folders[kind]), "--dtype", "float32", "-tp", "2", "-sc", config) as server:
            replies.append(server.chat(CHATS[0], max_tokens=40, logprobs=True).json()["choices"])
            accepted.append(served_counts(server)[0])
    alone = engine(folders[kind], **forcing(["mtp"]))
    alone.chat(CHATS[0], greedy(40), use_tqdm=False)

    assert replies[0] == replies[1]
    assert accepted == [0, scheduler_of(alone).drafts.accepted_tokens] and accepted[1] > 0


@slow
@pytest.mark.parametrize("head_too", [False, True])
@pytest.mark.parametrize("kind", ["fp8_by_channel", "w4a16_by_channel"])
def test_a_quantised_checkpoint_drafts_as_its_floats_do(folders, tmp_path, kind, head_too):
    def chosen(name, tensor):
        return is_linear(name, tensor) and "visual" not in name and (head_too or "mtp" not in name)

    llms = [
        engine(f, **forcing(["mtp"]))
        for f in write_quantised(folders["dense"], tmp_path, kind, chosen)
    ]

    packed, floats = (answers_from_drafts(llm, CHATS, greedy(40)) for llm in llms)

    assert packed == floats
    assert scheduler_of(llms[0]).drafts == scheduler_of(llms[1]).drafts


@slow
def test_an_adapter_is_applied_beside_the_heads_drafts(folders, tmp_path):
    model = HeadReference(folders["dense"]).model
    adapter = write_adapter(model, tmp_path, 1, r".*language_model.*_proj|lm_head")
    options = {"lora_request": [adapter.request, None]}
    plain, drafting = (
        engine(folders["dense"], enable_lora=True, **own) for own in (PLAIN, forcing("mtp"))
    )

    expected = answers(plain, CHATS, SEEDED, **options)

    assert answers_from_drafts(drafting, CHATS, SEEDED, **options) == expected
    assert expected != answers(plain, CHATS, SEEDED)


def with_queries(folder, target, value):
    shutil.copytree(folder, target)
    tensors = load_file(folder / "model.safetensors")
    tensors[QUERIES].fill_(value)
    save_file(tensors, target / "model.safetensors")
    return target


def test_by_default_it_drafts_unless_it_is_not_finite(folders, tmp_path, caplog):
    """Quantised weights that are not finite would otherwise stop the start."""
    settings = {"quantization": "int8", "enforce_eager": True}
    sound = engine(folders["dense"], **settings)
    damaged = engine(with_queries(folders["dense"], tmp_path / "nan", torch.nan), **settings)

    assert "mtp" in sources_of(sound) and "mtp" not in sources_of(damaged)
    assert "will not draft" in caplog.text and "will fail" not in caplog.text
    assert answers(damaged, CHATS, SEEDED) == answers(sound, CHATS, SEEDED)


@slow
def test_a_head_that_overflows_costs_only_its_drafts(folders, tmp_path, guesses):
    folder = with_queries(folders["dense"], tmp_path / "huge", 3e38)
    drafting, plain = engine(folder, **forcing("mtp")), engine(folder, **PLAIN)

    for params in (greedy(20, logprobs=2), SEEDED):
        assert answers(drafting, CHATS, params) == answers(plain, CHATS, params)
    assert any(logits.isnan().any() for *_, logits in guesses)


@slow
def test_the_conformance_kit_drafts_with_the_head(folders):
    verdicts = checked_here(str(folders["dense"]), "drafted", "weights")

    assert [verdict.status for verdict in verdicts.values()] == ["passed"] * 2, verdicts
    shares = re.findall(r"(\d+) of (\d+)", verdicts["drafted"].text)
    assert len(shares) == 2 and all(0 < int(right) < int(made) for right, made in shares)
    assert "skips" not in verdicts["weights"].text
