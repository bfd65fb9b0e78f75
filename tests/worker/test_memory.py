import pytest

from mmcore import EngineArgs, StartupError
from mmcore.step import Capacity
from mmcore.worker.memory import plan_memory
from mmcore.worker.profile import Profile
from support.simulation import groups


def wanted(context, **kinds):
    shape = {"blocks": 0, "block_size": 32, "step_tokens": 64, "sequences": 8}
    return Capacity(context=context, groups=groups(32, **kinds), steps_in_flight=1, **shape)


STEP = Profile(activation_bytes=1000, block_bytes=100)


def test_the_context_shrinks_to_what_fits_and_says_so(caplog):
    plan = plan_memory(EngineArgs(), STEP, usable=2000, wanted=wanted(4096), on_cpu=True)

    assert (plan.blocks, plan.context) == (10, 320)
    assert "cut from 4096 to 320" in caplog.text


def test_a_length_that_was_asked_for_and_cannot_fit_names_the_largest_that_can():
    with pytest.raises(StartupError, match="--max-model-len 320"):
        plan_memory(EngineArgs(max_model_len=4096), STEP, 2000, wanted(4096), True)


def test_the_piece_cache_always_holds_the_largest_image():
    step = Profile(1000, 100, piece_budget=1, image_rows=50, row_bytes=10)

    plan = plan_memory(EngineArgs(), step, 2000, wanted(32), True)

    assert (plan.piece_rows, plan.blocks) == (50, 5)


def test_recurrent_states_come_out_of_the_same_memory():
    plan = plan_memory(EngineArgs(), STEP, 2000, wanted(4096, recurrent=True, entry_blocks=2), True)

    assert (plan.blocks, plan.context, plan.sequences) == (10, 6 * 32, 2)


def test_a_cache_too_small_for_one_state_says_what_is_needed():
    args, hybrid = EngineArgs(num_gpu_blocks_override=4), wanted(64, recurrent=True, entry_blocks=2)

    with pytest.raises(StartupError, match="has 4 blocks, but one request needs at least 5"):
        plan_memory(args, STEP, 2000, hybrid, True)


def piece_cache_bytes(spare, context=8192, **settings):
    """For images of 6,404 rows of 8,192 values, as a model of 90 billion weights has."""
    step = Profile(0, 1 << 20, piece_budget=1, image_rows=6404, row_bytes=16384)
    plan = plan_memory(EngineArgs(**settings), step, spare, wanted(context), on_cpu=False)
    assert plan.context == context
    return plan.piece_rows * 16384


def test_a_gpus_piece_cache_grows_with_its_memory():
    assert piece_cache_bytes(50 << 30) == pytest.approx(2.5 * 2**30)


def test_a_gpus_piece_cache_holds_images_for_every_rank():
    assert piece_cache_bytes(20 << 30, tensor_parallel_size=4) == 16 * 6404 * 16384


def test_a_gpus_piece_cache_gives_way_to_the_context():
    assert 0.9 * 2**30 < piece_cache_bytes(50 << 30, context=49 * 1024 * 32) <= 2**30
