"""The images and requests that the checks try, chosen to be cheap and unlike each other."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from mmcore.api.frontend import Frontend
from mmcore.errors import InvalidRequest
from mmcore.inputs.prompts import Prompt
from mmcore.testing.clips import Clip
from mmcore.testing.golden_chats import STORY, Chat
from mmcore.testing.harness import Harness
from mmcore.testing.pictures import Picture, smallest_first
from mmcore.testing.reach import REPEATEDLY, reach, text_ids
from mmcore.testing.verdicts import Failure
from mmcore.tokenizing.base import ChatOptions

_SIZES = [
    (40, 30),
    (90, 41),
    (50, 130),
    (150, 110),
    (400, 90),
    (210, 700),
    (1000, 450),
    (900, 1200),
]
_QUESTION = "What is in this picture? Say what you see, and then say why."


@dataclass(frozen=True)
class Probe:
    """One user's message, or else a prompt of token ids."""

    parts: tuple[str | Picture | Clip, ...] = ()
    ids: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.ids:
            return f"a prompt of {len(self.ids)} token(s) of text"
        words = (f"{len(p.split())} word(s)" if isinstance(p, str) else p for p in self.parts)
        return f"a message of {', '.join(map(str, words))}"

    @property
    def pictures(self) -> list[Picture]:
        return [part for part in self.parts if isinstance(part, Picture)]

    @property
    def clips(self) -> list[Clip]:
        return [part for part in self.parts if isinstance(part, Clip)]

    @property
    def messages(self) -> Chat:
        return [{"role": "user", "content": [_written(part) for part in self.parts]}]

    def text(self, marker: str, video_marker: str = "") -> str:
        markers = {Picture: marker, Clip: video_marker}
        return "".join(p if isinstance(p, str) else markers[type(p)] for p in self.parts)

    def prompt(self, frontend: Frontend, *, chat: bool) -> Prompt:
        if self.ids:
            return Prompt(list(self.ids), None)
        if chat:
            return frontend.prompts.from_messages(self.messages, ChatOptions())
        claim, images = frontend.family.claim, [picture.draw() for picture in self.pictures]
        videos = [clip.part["video"] for clip in self.clips]
        return frontend.prompts.from_input(
            {
                "prompt": self.text(claim.image_marker or "", claim.video_marker or ""),
                "multi_modal_data": {"image": images, "video": videos or None},
                "mm_processor_kwargs": self.clips[0].settings if videos else None,
            }
        )


def _written(part: str | Picture | Clip) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Clip):
        return part.part
    detail = "low" if part.low_detail else "auto"
    return {"type": "image_pil", "image_pil": part.draw(), "detail": detail}


def has_chat_template(frontend: Frontend) -> bool:
    try:
        frontend.prompts.from_messages([{"role": "user", "content": "Hello"}], ChatOptions())
    except InvalidRequest:  # a base model
        return False
    return True


@cache
def sample_pictures(harness: Harness) -> list[Picture]:
    """Up to three, cheapest first, with different plans: wide and tall ones, and several pieces."""
    harness.need_images()
    plans = harness.plans([Picture(*size) for size in _SIZES])
    if not plans:
        harness.plan(Picture(*_SIZES[0]))
        raise Failure("mmcore_plan_image", "takes no ordinary image", str(Picture(*_SIZES[0])))

    def cost(picture: Picture) -> int:
        return sum(piece.cost for piece in plans[picture].pieces)

    unlike: dict[Any, Picture] = {}
    for picture in sorted(plans, key=lambda picture: (cost(picture), smallest_first(picture))):
        unlike.setdefault((tuple(plans[picture].pieces), plans[picture].grid), picture)
    cheapest, *others = [*unlike.values(), *(p for p in plans if p not in unlike.values())]
    wide = [picture for picture in others if picture.width > picture.height][:1]
    tall = [picture for picture in others if picture.width < picture.height][:1]
    chosen = [cheapest, *sorted([*wide, *tall], key=cost)]
    return [replace(picture, seed=seed) for seed, picture in enumerate(chosen)]


def sample_probes(harness: Harness) -> list[Probe]:
    """Smallest first. The last goes past the config's lengths, if there are any within reach."""
    far = reach(harness, REPEATEDLY)
    long = [Probe(ids=text_ids(harness, far.tokens))] if far.passed else []
    return [*_messages(harness), *long]


def _messages(harness: Harness) -> list[Probe]:
    """Some share a beginning or an image, as requests that meet in a cache do."""
    texts = [Probe(("Hello",)), Probe((STORY,))]
    if not harness.family.takes_images:
        return [*texts, Probe((f"{STORY} {_QUESTION}",)), Probe((" ".join([STORY] * 4),))]
    first, *others = sample_pictures(harness)
    twin = replace(first, seed=len(others) + 1)
    pairs = [Probe(("Compare", twin, "with", first, "briefly."))] * (harness.args.image_limit > 1)
    singles = [Probe((picture, _QUESTION)) for picture in (first, twin, *others)]
    low = Probe((replace(first, low_detail=True), STORY))
    return [*texts, *singles, low, *pairs, *_with_videos(harness, first)]


def _with_videos(harness: Harness, picture: Picture) -> list[Probe]:
    """The second has an odd number of frames, and an image whose positions follow the video's."""
    clip = Clip(num_frames=4)
    if not harness.family.takes_videos:
        return []
    tokens = sum(len(group.plan.token_ids) for group in harness.plan_video(clip).groups)
    if 2 * tokens > harness.worker.info.capacity.context:
        return []
    odd = replace(clip, num_frames=3)
    return [Probe((clip, _QUESTION)), Probe(("Compare", odd, "with", picture))]
