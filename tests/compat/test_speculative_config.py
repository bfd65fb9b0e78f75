import shlex

import pytest

from mmcore import EngineArgs, StartupError
from mmcore.speculative_config import SOURCES, Speculation

LOOK_UPS = frozenset({"ngram", "grammar"})


def named(sources, **settings):
    return Speculation(frozenset(sources), named=True, **settings)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", Speculation(SOURCES)),
        ("-sc auto", Speculation(SOURCES)),
        ("-sc {}", Speculation(SOURCES)),
        ("--speculative-config none", named(())),
        ("--speculative-config None", named(())),
        ("--spec-method none", named(())),
        ("--spec-tokens 0", Speculation(frozenset())),
        ("--spec-tokens 2", Speculation(most_drafts=2)),
        ("-sc grammar", named({"grammar"})),
        ("-sc.method suffix", named(LOOK_UPS)),
        ("-sc.method+ mtp,grammar", named({"mtp", "grammar"})),
        ("""-sc '["self"]'""", named({"self"})),
        ("-sc.method self -sc.adaptive false", named({"self", *LOOK_UPS}, adaptive=False)),
        (
            "--speculative-config.method qwen3_next_mtp -sc.disable-by-batch-size 4",
            named({"mtp", *LOOK_UPS}, most_requests=4),
        ),
        ("--spec-method mtp --spec-tokens 3", named({"mtp", *LOOK_UPS}, most_drafts=3)),
        ("--speculative-model [ngram] --num-speculative-tokens 5", named(LOOK_UPS, most_drafts=5)),
        (
            """-sc '{"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}'""",
            named(LOOK_UPS, shortest_match=2, longest_match=4),
        ),
        (
            "--spec-model ngram -sc.prompt_lookup_min 12",
            named(LOOK_UPS, shortest_match=12, longest_match=12),
        ),
    ],
)
def test_each_spelling_of_the_settings(parsed, flags, expected):
    engine = parsed("model", *shlex.split(flags)).engine

    assert engine._speculation == expected and engine.notices() == []


@pytest.mark.parametrize(
    "config",
    [
        {"method": "ngram", "num_speculative_tokens": 3, "model": None},
        {"model": "[ngram]", "num-speculative-tokens": 3.0},
        '{"method": "ngram_gpu", "num_speculative_tokens": "3"}',
    ],
)
def test_the_library_takes_a_dict_or_its_json(config):
    assert EngineArgs(speculative_config=config)._speculation == named(LOOK_UPS, most_drafts=3)


def test_a_config_file_takes_a_mapping_dotted_keys_or_off(parsed, tmp_path):
    file = tmp_path / "serve.yaml"
    for text, expected in {
        "speculative-config: off": named(()),
        "speculative-config: none": named(()),
        "speculative-config: {method: ngram}": named(LOOK_UPS),
        "speculative-config.method: ngram\nspec-tokens: 2": named(LOOK_UPS, most_drafts=2),
    }.items():
        file.write_text(text)

        assert parsed("--config", str(file)).engine._speculation == expected


@pytest.mark.parametrize(
    ("config", "said", "expected"),
    [
        (
            {"method": "eagle3", "model": "a/b", "num_speculative_tokens": 1},
            "eagle3",
            Speculation(),
        ),
        ({"model": "a/b", "draft_tensor_parallel_size": 1}, "model a/b", Speculation()),
        ({"method": "ngrams"}, "Did you mean ngram?", Speculation()),
        ({"method": "mtp", "model": "a/b"}, "second model", named({"mtp", *LOOK_UPS})),
        ({"method": "ngram", "enforce_eager": True}, "enforce_eager", named(LOOK_UPS)),
        ({"adaptiv": False}, "Did you mean adaptive?", Speculation()),
        ({"num_speculative_tokens": 32}, "beyond 15", Speculation(most_drafts=15)),
    ],
)
def test_what_cannot_be_honoured_gets_one_notice_and_still_starts(config, said, expected):
    args = EngineArgs(speculative_config=config)

    [notice] = args.notices()
    assert "no effect" in notice and said in notice
    assert args._speculation == expected


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"speculative_config": "{method: ngram}"}, "not valid JSON"),
        ({"speculative_config": 3}, "Give a method"),
        ({"speculative_config": {"method": ["ngram", "eagle"]}}, "list of sources"),
        ({"speculative_config": {"method": {"a": 1}}}, "Give one of"),
        ({"speculative_config": {"adaptive": "no"}}, "true or false"),
        ({"speculative_config": {"num_speculative_tokens": True}}, "whole number"),
        ({"speculative_config": {"prompt_lookup_min": 5, "prompt_lookup_max": 2}}, "Lower"),
        ({"spec_tokens": -1}, "--spec-tokens must be a whole number"),
        ({"spec_method": "mtp", "speculative_config": "ngram"}, "only one"),
    ],
)
def test_malformed_settings_are_refused(given, said):
    with pytest.raises(StartupError, match=said):
        EngineArgs(**given)
