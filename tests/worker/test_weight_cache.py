"""The cache of quantised weights, through `LLM`. A start with the cache off is the reference."""

import errno
import logging
import math
import os
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

import mmcore_text
from mmcore import LLM, StartupError
from mmcore.checkpoint.sources import StoredTensors
from mmcore.machine import MAPPED_WEIGHTS
from mmcore.worker import graphs, loading, step_size
from mmcore.worker.drafting import setup
from mmcore.worker.drafting.coarse_copy import CoarseCopy
from mmcore.worker.weight_cache import folders, keys, store
from mmcore_kernels import CaptureError
from mmcore_kernels.cpu.recording import Recording
from support import checkpoints
from support.chats import greedy, picture, user
from support.quantisers import write_quantised

MATRICES = 9  # four in each of two layers, and the output layer
UP = "model.layers.1.mlp.up_proj.weight"
DAY = 24 * 3600


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MMCORE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(text_model, tmp_path):
    return shutil.copytree(text_model, tmp_path / "model")


@pytest.fixture
def start(cache, caplog):
    """Returns the model, and how many matrices it quantised and took from the cache."""
    caplog.set_level(logging.INFO, "mmcore")

    def run(folder, **options):
        caplog.clear()
        llm = LLM(folder, **{"quantization": "int4", "max_num_seqs": 8, **options})
        counts = re.search(r"Quantised (\d+) matrices, and took (\d+)", caplog.text)
        return llm, counts and (int(counts[1]), int(counts[2]))

    return run


@pytest.fixture(autouse=True)
def steady_code(monkeypatch, request):
    """Otherwise saving a source file while the tests run would make them fail."""
    if "code" not in request.node.name:
        monkeypatch.setattr("mmcore.worker.loading.code_digest", lambda modules: "code")


def answer(llm, *images):
    [result] = llm.chat([user(*images, "the quick fox")], greedy(logprobs=1))
    return result.outputs[0].token_ids, result.outputs[0].cumulative_logprob


def uncached(folder, *images, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MMCORE_CACHE_DIR", "off")
        return answer(LLM(folder, **{"quantization": "int4", **options}), *images)


def matrices(cache):
    return sorted(cache.rglob(f"*{MAPPED_WEIGHTS}"))


def rewrite(folder, name, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors[name])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def overwrite(file, contents):
    file.unlink()
    file.write_bytes(contents)


@pytest.mark.parametrize(
    ("quantization", "isa"), [("int4", ""), ("int8", ""), ("int4", "reference")]
)
def test_a_second_start_answers_the_same_without_reading_the_matrices(
    vision_model, start, monkeypatch, quantization, isa
):
    monkeypatch.setenv("MMCORE_CPU_ISA", isa)
    _, (packed, _) = start(vision_model, quantization=quantization)
    names, read = [], StoredTensors.read
    monkeypatch.setattr(
        StoredTensors, "read", lambda self, name, *a: names.append(name) or read(self, name, *a)
    )

    llm, counts = start(vision_model, quantization=quantization)

    assert packed >= MATRICES and counts == (0, packed)
    assert names and not [n for n in names if re.search(r"text_model.*proj\.weight|lm_head", n)]
    assert answer(llm, picture()) == uncached(vision_model, picture(), quantization=quantization)


def test_mapped_weights_outlive_their_files_being_replaced_and_deleted(
    model, start, cache, monkeypatch
):
    growing = iter(range(0, 1 << 60, 1 << 30))
    monkeypatch.setattr(store, "_LEAST_MAPPED_BYTES", 0)
    monkeypatch.setattr(store, "files_in_huge_pages", lambda: next(growing))
    start(model)
    expected, (llm, _) = uncached(model), start(model)
    assert Path("/proc/self/maps").read_text().count(str(cache)) == MATRICES

    rewrite(model, UP, lambda weight: weight.neg_())
    assert start(model)[1] == (MATRICES, 0)
    shutil.rmtree(cache)

    assert answer(llm) == expected


def test_weights_that_would_be_in_small_pages_are_copied(model, start, cache, monkeypatch):
    monkeypatch.setattr(store, "_LEAST_MAPPED_BYTES", 0)
    start(model)

    llm, counts = start(model)

    assert counts == (0, MATRICES) and str(cache) not in Path("/proc/self/maps").read_text()
    assert answer(llm) == uncached(model)


@pytest.mark.parametrize(("room", "dropped"), [(1 << 40, 0), (1000, MATRICES)])
def test_the_source_gives_up_its_pages_only_if_memory_is_short(
    model, start, monkeypatch, room, dropped
):
    files = []
    monkeypatch.setattr("mmcore.worker.loading.available_memory", lambda: room)
    monkeypatch.setattr(store, "_RELIEF_BYTES", 1)
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *_: files.append(os.fstat(file).st_ino))

    start(model)

    assert files == [(model / "model.safetensors").stat().st_ino] * dropped


def test_only_the_damaged_files_are_made_again(model, start, cache, caplog):
    start(model)
    emptied, cut, flipped, extended, swapped, missing, other, *_ = matrices(cache)
    overwrite(emptied, b"")
    overwrite(cut, cut.read_bytes()[:-100])
    overwrite(flipped, bytes([flipped.read_bytes()[0] ^ 1]) + flipped.read_bytes()[1:])
    overwrite(extended, extended.read_bytes() + b"\0")
    overwrite(swapped, other.read_bytes())
    missing.unlink()
    [trials] = cache.rglob("*-start.trials")
    overwrite(trials, trials.read_bytes().replace(b'"block_bytes": ', b'"block_bytes": -'))

    llm, counts = start(model)

    assert counts == (6, MATRICES - 6) and "damaged, and were made again: 5" in caplog.text
    assert answer(llm) == uncached(model)
    assert start(model)[1] == (0, MATRICES)


def test_a_damaged_calibration_is_measured_again(model, start, cache, caplog):
    start(model)
    start(model)
    assert "rough copy" not in caplog.text
    [kept] = cache.rglob("*-calibration.trials")
    overwrite(kept, kept.read_bytes()[:-4] + b"1234")

    llm, _ = start(model)

    assert "rough copy" in caplog.text and answer(llm) == uncached(model)


def test_a_changed_weight_is_noticed_though_its_file_keeps_its_size_and_date(
    model, start, cache, monkeypatch
):
    monkeypatch.setattr(keys, "_SAMPLES", 0)
    before, stored = answer(start(model)[0]), (model / "model.safetensors").stat()
    rewrite(model, UP, lambda weight: weight.neg_())
    os.utime(model / "model.safetensors", ns=(stored.st_atime_ns, stored.st_mtime_ns))

    llm, counts = start(model)

    assert counts == (MATRICES, 0) and len(matrices(cache)) == MATRICES
    assert answer(llm) == uncached(model) != before


def test_changed_code_of_a_plugin_makes_the_cache_stale(model, start, tmp_path, monkeypatch):
    (tmp_path / "plugin").mkdir()
    (tmp_path / "plugin/model.py").write_text("transposed = False")
    monkeypatch.setattr(mmcore_text, "__path__", [*mmcore_text.__path__, str(tmp_path / "plugin")])
    start(model)
    assert start(model)[1] == (0, MATRICES)

    (tmp_path / "plugin/model.py").write_text("transposed = True")

    assert start(model)[1] == (MATRICES, 0)


def test_each_quantisation_and_dtype_has_its_own_entry(model, start):
    variants = [{}, {"quantization": "int8"}, {"dtype": "float32"}, {"enable_lora": True}]

    assert [start(model, **options)[1] for options in variants] == [(MATRICES, 0)] * 4
    assert [start(model, **options)[1] for options in variants] == [(0, MATRICES)] * 4


def test_only_the_layers_that_a_checkpoint_has_not_quantised_are_kept(start, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    original = checkpoints.write_text_model(tmp_path / "original", **sizes)
    folder, _ = write_quantised(original, tmp_path, "awq", lambda name, _: "_proj" in name)
    assert start(folder, quantization="int8")[1] == (1, 0)  # the output layer

    llm, counts = start(folder, quantization="int8")

    assert counts == (0, 1) and answer(llm) == uncached(folder, quantization="int8")


def test_experts_are_cached(tmp_path, start):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    folder = checkpoints.write_text_model(tmp_path / "experts", "Qwen3Moe", head_dim=16, **sizes)
    start(folder)

    llm, counts = start(folder)

    assert counts == (0, 2 * (4 + 2 * 4) + 1) and answer(llm) == uncached(folder)


@pytest.mark.slow
def test_each_rank_keeps_its_own_shard(model, cache):
    def run():
        return answer(LLM(model, quantization="int4", tensor_parallel_size=2))

    first = run()
    written = {file: file.stat().st_ino for file in matrices(cache)}

    assert run() == first == uncached(model, tensor_parallel_size=2)
    assert len(written) == 2 * MATRICES
    assert written == {file: file.stat().st_ino for file in matrices(cache)}


def test_a_weight_that_is_not_finite_is_refused_at_every_start(model, start):
    rewrite(model, UP, lambda weight: weight[0].fill_(math.nan))

    for _ in range(2):
        with pytest.raises(StartupError, match=r"up_proj\.weight holds NaN"):
            start(model)


def test_a_start_that_was_killed_is_continued(model, start, cache, monkeypatch):
    renames, replace = iter(range(3)), Path.replace

    def killed_at_the_fourth(partial, path):
        if path.suffix == MAPPED_WEIGHTS and next(renames, None) is None:
            shutil.copy(partial, partial.with_suffix(".left.partial"))
            raise KeyboardInterrupt
        return replace(partial, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", killed_at_the_fourth)
        start(model)
    assert [*cache.rglob("*.partial")]

    assert start(model)[1] == (MATRICES - 3, 3)
    assert not [*cache.rglob("*.partial")]


def test_another_start_may_run_while_one_is_writing(model, start, cache, monkeypatch, caplog):
    others, replace = [], Path.replace

    def after_another_start(partial, path):
        monkeypatch.setattr(Path, "replace", replace)
        others.append(LLM(model, quantization="int4"))
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", after_another_start)
    llm, _ = start(model)

    assert "cannot all be kept" not in caplog.text
    assert answer(llm) == answer(others[0]) == uncached(model)
    assert start(model)[1] == (0, MATRICES)


@pytest.mark.parametrize("trouble", ["not a folder", "read-only", "nearly full", "full"])
def test_a_cache_that_cannot_be_written_costs_one_warning(
    model, start, cache, monkeypatch, caplog, trouble
):
    def failing(*arguments, **named):
        raise OSError(code := errno.ENOSPC if trouble == "full" else errno.EROFS, os.strerror(code))

    if trouble == "not a folder":
        cache.touch()
    elif trouble == "nearly full":
        disk = SimpleNamespace(total=100 << 30, free=1 << 30)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    else:
        monkeypatch.setattr(Path, "replace" if trouble == "full" else "mkdir", failing)

    llm, _ = start(model)

    assert caplog.text.count("cannot all be kept") == 1 and "MMCORE_CACHE_DIR" in caplog.text
    assert not matrices(cache) and not [*cache.rglob("*.partial")]
    assert answer(llm) == uncached(model)


@pytest.mark.parametrize("options", [{"quantization": None}, {"load_format": "dummy"}])
def test_nothing_is_kept_of_small_unquantised_or_random_weights(model, start, cache, options):
    start(model, **options)

    assert not cache.exists()


def test_abandoned_entries_are_removed_and_nothing_else_is(tmp_path):
    def entry(name, days, source=tmp_path):
        made = folders.Entry(tmp_path / "weights", name, source, None, "stamp")
        made.write(made.path("matrix"), [b"1"], 1)
        return made.folder, days

    ages = dict(
        [
            entry("recent", 29),
            entry("unused", 31),
            entry("just-orphaned", 0.5, tmp_path / "gone"),
            entry("orphaned", 2, tmp_path / "gone"),
            entry("in-use", 31),
            (tmp_path / "weights/notes", 99),
        ]
    )
    for folder, days in ages.items():
        folder.mkdir(exist_ok=True)
        os.utime(folder, (time.time() - days * DAY,) * 2)

    folders.Entry(tmp_path / "weights", "in-use", tmp_path, None, "stamp")

    left = {re.sub("-[0-9a-f]{32}", "", folder.name) for folder in ages if folder.exists()}
    assert left == {"recent", "just-orphaned", "in-use", "notes"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "/home/u/.cache/mmcore/weights"),
        ({"XDG_CACHE_HOME": "/x"}, "/x/mmcore/weights"),
        ({"XDG_CACHE_HOME": "relative"}, "/home/u/.cache/mmcore/weights"),
        ({"XDG_CACHE_HOME": "/x", "MMCORE_CACHE_DIR": "~/own"}, "/home/u/own/weights"),
        ({"MMCORE_CACHE_DIR": "OFF"}, None),
    ],
)
def test_where_it_lies(monkeypatch, variables, expected):
    unset = {"HOME": "/home/u", "XDG_CACHE_HOME": "", "MMCORE_CACHE_DIR": ""}
    for name, value in (unset | variables).items():
        monkeypatch.setenv(name, value)

    assert folders.cache_root() == (expected and Path(expected))


def test_the_profile_is_reused_until_a_setting_changes(model, start, monkeypatch):
    runs, profile = [], step_size.profile
    monkeypatch.setattr(step_size, "profile", lambda *a, **k: runs.append(1) or profile(*a, **k))

    first, again = (start(model)[0]._frontend.worker_info.capacity for _ in range(2))
    assert len(runs) == 1 and first == again

    assert start(model, max_num_seqs=4)[1] == (0, MATRICES) and len(runs) == 2


def test_graphs_that_passed_before_are_still_checked_but_on_fewer_rows(model, start, monkeypatch):
    rows, broken, check = [], False, graphs.check_replay

    def counted(replayed, *others):
        rows.append(len(replayed))
        if broken:
            raise CaptureError("they differ")
        check(replayed, *others)

    def checked():
        rows.clear()
        llm, _ = start(model, speculative_config="none")
        return llm._frontend.worker_info.graphs["decode"], [*rows]

    monkeypatch.setattr(graphs, "check_replay", counted)
    monkeypatch.setattr(Recording, "skips_padding", False)  # so that every size has a graph
    assert [checked(), checked()] == [("captured", [1, 2, 3, 6]), ("captured", [1, 2, 2, 2])]
    broken = True
    assert checked() == ("eager", [1])
    broken = False
    assert checked() == ("captured", [1, 2, 3, 6])


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(loading, "_SLOW_TRIALS_BYTES", 0)


def test_a_large_unquantised_model_keeps_its_profile_and_no_weights(
    model, cache, as_if_large, monkeypatch
):
    runs, profile = [], step_size.profile
    monkeypatch.setattr(step_size, "profile", lambda *a, **k: runs.append(1) or profile(*a, **k))

    first, again = (LLM(model, max_num_seqs=8) for _ in range(2))

    assert len(runs) == 1 and answer(first) == answer(again) and not matrices(cache)
    assert first._frontend.worker_info == again._frontend.worker_info


def test_such_a_model_does_not_warn_if_nothing_can_be_kept(model, cache, as_if_large, caplog):
    cache.write_text("a file, where a folder should be")

    LLM(model, max_num_seqs=8)

    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def drafting(model, cache, as_if_large, monkeypatch):
    """Starts the model. Returns the bytes of its copy for drafts, and whether it made that."""

    def run(**options):
        copies, built, in_use, build = [], [], CoarseCopy.in_use, CoarseCopy.build
        with monkeypatch.context() as patch:
            patch.setattr(CoarseCopy, "in_use", lambda own: copies.append(own) or in_use(own))
            patch.setattr(CoarseCopy, "build", lambda *given: built.append(build(*given)))
            LLM(model, max_num_seqs=8, speculative_config={"method": "self"}, **options)
        return [(own.data.tolist(), own.gains.tolist()) for own in copies[0].matrices], bool(built)

    return run


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_later_start_takes_the_copy_for_drafts_from_the_cache(drafting, quantization):
    first, built = drafting(quantization=quantization)

    assert first and built
    assert drafting(quantization=quantization) == (first, False)


def test_a_damaged_copy_is_made_again(drafting, cache):
    first, _ = drafting()
    [kept] = matrices(cache)
    overwrite(kept, b"1234" + kept.read_bytes()[4:])

    assert [drafting(), drafting()] == [(first, True), (first, False)]


def test_a_large_copy_is_not_kept(drafting, cache, monkeypatch):
    monkeypatch.setattr(setup, "_MOST_CACHED_BYTES", 1000)

    assert drafting()[1] and not matrices(cache)
