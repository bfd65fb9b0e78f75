"""The vocabulary is indexed for grammars ahead of time, where that holds up no other request."""

import pytest

from mmcore import InvalidRequest
from mmcore.worker.sampler import Sampler
from support.families import claimed
from support.faults import children
from support.serving import serving, wait_until


def test_the_first_grammar_then_reads_no_token(llama, monkeypatch):
    grammar = llama.params({"regex": "a+"}).constraint.grammar
    sampler = Sampler(llama.kernels, llama.family)
    sampler.index_vocabulary(llama.width)
    monkeypatch.setattr(llama.family.tokenizer, "token_bytes", None)

    sampler.compile(grammar, llama.width)

    assert sampler.has_compiled(grammar)


def test_a_model_that_can_take_no_grammar_starts_all_the_same(llama, text_model):
    family = claimed(text_model)
    vars(family)["stop_token_ids"] = frozenset()
    sampler = Sampler(llama.kernels, family)

    sampler.index_vocabulary(llama.width)

    with pytest.raises(InvalidRequest, match="no end-of-text token"):
        sampler.compile("", llama.width)


def test_a_servers_engine_does_so_without_being_asked(text_model):
    with serving(text_model, "--enforce-eager") as server:
        (engine,) = children(server, "engine_main")

        wait_until(lambda: any("llguidance" in mapped.path for mapped in engine.memory_maps()))
