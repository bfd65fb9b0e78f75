"""The families that take video, on their generated checkpoints, against transformers."""

import json
import random
import shutil
from functools import cache

import pytest

from mmcore import LLM
from mmcore.plugin import ChatOptions, InvalidRequest, VideoInfo, VideoOptions, video_slot
from mmcore.testing import (
    BoundPlugin,
    TransformersReference,
    check_golden,
    greedy,
    message,
    random_image,
    random_video,
)
from mmcore.testing.transformers_video import sampled_frames
from support.gpu_goldens import PLUGINS

FOLDERS = {
    "Qwen2-VL": "qwen2_vl/tests/data/tiny_qwen2",
    "Qwen2.5-VL": "qwen2_vl/tests/data/tiny",
    "Qwen3-VL": "qwen3_vl/tests/data/tiny",
    "Qwen3.5": "qwen3_5/tests/data/tiny",
    "Gemma 4, small": "gemma4/tests/data/small",
    "Gemma 4, two-way": "gemma4/tests/data/dense",
}
EACH_PROCESSOR = ["Qwen2.5-VL", "Qwen3-VL", "Gemma 4, small"]
QWEN = EACH_PROCESSOR[:2]


@pytest.fixture(scope="module")
def reference():
    return cache(lambda family: TransformersReference(PLUGINS / FOLDERS[family]))


def start(folder, **settings):
    return LLM(PLUGINS / FOLDERS.get(folder, folder), dtype="float32", **settings)


def planned_ids(plugin, part):
    """The ids of a prompt that is one video."""
    (pixels, metadata), settings = part["video"], {**part}
    del settings["type"], settings["video"]
    rates = {key: settings.pop(key, None) for key in ("fps", "num_frames")}
    options, (count, height, width, _) = VideoOptions(settings=settings, **rates), pixels.shape
    video = VideoInfo(width=width, height=height, frames=count, fps=metadata["fps"])
    plan = plugin.plan_video(video, plugin.sample_frames(video, options), options)
    runs = (token for group in plan.groups for token in group.plan.token_ids)
    return [*plugin.tokenizer.encode(plan.before), *runs, *plugin.tokenizer.encode(plan.after)]


def assert_same_run(plugin, reference, part):
    ours = planned_ids(plugin, part)
    theirs = reference.inputs([message("user", part)])["input_ids"][0].tolist()
    bare = plugin.tokenizer.encode_chat(
        [{"role": "user", "content": [{"type": "video"}]}], ChatOptions()
    ).token_ids
    slot = bare.index(video_slot(0))
    assert [*bare[:slot], *ours, *bare[slot + 1 :]] == theirs


@pytest.mark.parametrize("family", FOLDERS)
def test_answers_equal_transformers_in_chunks_and_from_the_cache(family, reference):
    clip = random_video(1, frames=40, rate=0.3, num_frames=4)
    odd = [
        random_video(n, size, 7, 3.0, num_frames=3) for n, size in enumerate([(50, 99), (64, 32)])
    ]
    chats = {
        "one video": [message("user", clip, "what happens?")],
        "by rate": [message("user", "at 1 fps: ", random_video(2, frames=25, rate=6.0, fps=1))],
        "two and an image": [message("user", odd[0], odd[1], "or", random_image(), "a fox?")],
        "a second question": [message("user", clip, "and the dog?")],
    }
    *cases, second = (reference(family).case(name, chat, 3) for name, chat in chats.items())
    llm = start(family, max_num_batched_tokens=29)

    check_golden(llm, cases, tolerance=2e-4)
    [result] = check_golden(llm, [second], tolerance=2e-4)

    assert result.num_cached_tokens >= 32


def test_the_same_frames_at_another_rate_do_not_share_a_prefix(reference):
    """Only their positions differ."""
    videos = (random_video(frames=8, rate=rate) for rate in (2.0, 0.5))
    llm = start("Qwen2.5-VL")

    for video in videos:
        case = reference("Qwen2.5-VL").case("rate", [message("user", video, "fox?")], 2)
        check_golden(llm, [case], tolerance=2e-4)


@pytest.mark.parametrize("family", EACH_PROCESSOR)
def test_frames_from_an_excerpt_keep_their_times_and_their_rate(family, reference):
    """With `video_start`, qwen_vl_utils counts the excerpt's frames, but keeps their numbers."""
    pixels, _ = random_video(frames=6)["video"]
    about = {"fps": 10.0, "total_num_frames": 51, "frames_indices": [*range(300, 351, 10)]}
    part = {"type": "video", "video": (pixels, about), "do_sample_frames": False}

    case = reference(family).case("excerpt", [message("user", part, "fox?")], 2)

    check_golden(start(family), [case], tolerance=2e-4)


@pytest.mark.parametrize("family", EACH_PROCESSOR)
def test_the_frames_taken_are_the_processors(family, reference):
    plugin, pick = BoundPlugin(PLUGINS / FOLDERS[family]), random.Random(0)
    for _ in range(300):
        frames, rate = pick.choice([61, 100, 999, 17982]), pick.choice([10, 23.976, 25, 59.94])
        video = VideoInfo(width=640, height=360, frames=frames, fps=rate)
        asked = pick.choice(
            [{}, {"fps": pick.uniform(0.1, 9)}, {"num_frames": pick.randint(2, 60)}]
        )

        expected = sampled_frames(reference(family).video_processor, video, asked)

        if expected is not None:
            found = plugin.sample_frames(video, VideoOptions(**asked))
            assert found == expected, (video, asked)


@pytest.mark.parametrize("family", EACH_PROCESSOR)
def test_the_tokens_are_the_processors_at_any_size(family, reference):
    plugin, pick = BoundPlugin(PLUGINS / FOLDERS[family]), random.Random(0)
    choices = [{}, {"max_soft_tokens": 140}]
    if family in QWEN:
        size = {"size": {"shortest_edge": 5000, "longest_edge": 90_000}}
        choices = [{}, size, {**size, "cap_pixels_per_frame": True, "max_video_tokens": 30}]
    for _ in range(30):
        size, count = (pick.randint(5, 260), pick.randint(5, 260)), pick.randint(2, 6)
        part = random_video(0, size, 6, pick.uniform(0.02, 9), num_frames=count)

        assert_same_run(plugin, reference(family), part | pick.choice(choices))


@pytest.mark.parametrize("family", QWEN)
def test_frames_that_are_already_resized_keep_their_size(family, reference):
    part = random_video(0, (320, 160), 4, do_resize=False, num_frames=4)

    assert_same_run(BoundPlugin(PLUGINS / FOLDERS[family]), reference(family), part)


@pytest.mark.parametrize("file", ["video_preprocessor_config.json", "processor_config.json"])
@pytest.mark.parametrize("family", QWEN)
def test_the_video_processors_own_file_goes_before_the_images(family, file, tmp_path):
    folder = shutil.copytree(PLUGINS / FOLDERS[family], tmp_path / "copy")
    stated = {"patch_size": 8, "size": {"shortest_edge": 300, "longest_edge": 3000}}
    stated |= {"do_sample_frames": True, "fps": 0.5, "min_frames": 2}
    (folder / file).write_text(
        json.dumps(stated if "video" in file else {"video_processor": stated})
    )

    assert_same_run(BoundPlugin(folder), TransformersReference(folder), random_video(frames=24))


@pytest.mark.parametrize("family", QWEN)
def test_pixel_limits_are_those_of_one_frame_and_of_all_groups(family):
    plugin = BoundPlugin(PLUGINS / FOLDERS[family])
    video, token = VideoInfo(width=640, height=640, frames=8, fps=2), 16 * 16

    def rows(**settings):
        plan = plugin.plan_video(video, range(8), VideoOptions(settings=settings))
        return [group.plan.pieces[0].rows for group in plan.groups]

    assert rows(max_pixels=4 * token) == [4] * 4
    assert rows(total_pixels=36 * token) == [9] * 4
    assert rows(total_pixels=100 * token, max_pixels=4 * token) == [4] * 4


@pytest.mark.parametrize(
    "settings", [{"max_pixels": "a lot"}, {"max_frames": 0}, {"do_resize": 0}, {"size": 5}], ids=str
)
def test_a_malformed_setting_is_refused_by_name(settings):
    plugin = BoundPlugin(PLUGINS / FOLDERS["Qwen3-VL"])

    with pytest.raises(InvalidRequest, match=next(iter(settings))):
        planned_ids(plugin, random_video() | settings)


def test_qwen2_takes_every_frame_only_while_that_is_cheap():
    plugin = BoundPlugin(PLUGINS / FOLDERS["Qwen2-VL"])
    short, long = (VideoInfo(width=128, height=96, frames=n, fps=30) for n in (61, 1800))

    assert plugin.sample_frames(short) == [*range(61)]
    assert plugin.sample_frames(long) == [*range(0, 1800, 15)]


@pytest.mark.parametrize("family", EACH_PROCESSOR)
def test_a_video_of_one_frame_is_answered_and_a_long_one_is_thinned(family):
    llm = start(family, max_model_len=512)
    chats = [[message("user", random_video(0, (64, 48), frames), "fox?")] for frames in (1, 600)]

    one, long = (result.videos[0] for result in llm.chat(chats, greedy(2)))

    assert (one.frames, one.frames_wanted) == (1, 1)
    assert 1 < long.frames < long.frames_wanted


@pytest.mark.parametrize("family", EACH_PROCESSOR)
def test_a_raw_prompt_may_be_text_or_ids_with_a_marker_or_the_processors_ids(family, reference):
    part = random_video(num_frames=4)
    case = reference(family).case("raw", [message("user", part, "fox?")], 2)
    processor = reference(family).processor
    bare = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "fox?"}]}]
    text = processor.apply_chat_template(bare, add_generation_prompt=True, tokenize=False)
    marked = processor.tokenizer.encode(text, add_special_tokens=False)
    prompts = [
        {"prompt": text},
        *({"prompt_token_ids": i} for i in (marked, case["prompt_token_ids"])),
    ]
    video = {"multi_modal_data": {"video": part["video"]}, "mm_processor_kwargs": {"num_frames": 4}}
    llm = start(family)

    for result in llm.generate([prompt | video for prompt in prompts], greedy(2)):
        assert result.prompt_token_ids == case["prompt_token_ids"]
        assert result.outputs[0].token_ids == case["output_token_ids"]
    with pytest.raises(InvalidRequest, match="2 video marker"):
        llm.generate({"prompt_token_ids": marked * 2} | video)
