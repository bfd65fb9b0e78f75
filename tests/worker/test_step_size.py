"""How start-up shrinks a GPU's step, with a formula in place of the profile."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from mmcore import EngineArgs, StartupError
from mmcore.worker import step_size
from mmcore.worker.profile import Profile


@pytest.fixture
def largest(monkeypatch):
    def largest(usable, encoder=0, on_other_rank=lambda own: own, **flags):
        """A step needs a byte for each token, or `encoder` bytes if that is more."""

        def profile(family, model, layout, tokens, sequences, eager):
            if max(tokens, encoder) > usable:
                raise torch.OutOfMemoryError("the scratch cache did not fit")
            return Profile(max(tokens, encoder), 1)

        def all_gather(own):
            return [own, on_other_rank(own) if isinstance(own, Profile) else own]

        monkeypatch.setattr(step_size, "profile", profile)
        device = MagicMock(kind="cuda", all_gather=all_gather)
        args, loaded = EngineArgs(model="any", **flags), SimpleNamespace(model=None, faults={})
        return step_size.largest_step(args, MagicMock(), loaded, device, None, 4096, usable)[:2]

    return largest


@pytest.mark.parametrize(
    ("usable", "flags", "expected"),
    [
        (20_000, {}, (8192, 256)),
        (5000, {}, (2048, 64)),
        (600, {}, (512, 32)),
        (5000, {"max_num_seqs": 100}, (2048, 100)),
        (5000, {"max_num_batched_tokens": 8192}, (4096, 256)),
    ],
)
def test_a_step_leaves_half_the_memory_to_the_caches_unless_it_was_set(
    largest, usable, flags, expected
):
    assert largest(usable, **flags) == expected


def test_a_step_is_not_halved_if_an_image_takes_the_memory_anyway(largest):
    assert largest(12_000, encoder=8000) == (8192, 256)


def test_all_ranks_shrink_if_one_runs_out(largest):
    def short_of_memory(own):
        return "out of memory" if own.activation_bytes > 4096 else own

    assert largest(99_000, on_other_rank=short_of_memory) == (4096, 128)


def test_if_nothing_fits_the_error_says_what_to_do(largest):
    with pytest.raises(StartupError, match=r"scratch cache did not fit.*smaller images"):
        largest(100, encoder=200)
