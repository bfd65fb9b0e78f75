"""Compares answers with transformers', and on a difference looks for where it begins.

Only one model is in memory at a time, so all that the plugin gives is recorded first.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from mmcore.family.video_options import with_settings
from mmcore.inputs.prompts import Prompt
from mmcore.testing.boundaries import Boundaries
from mmcore.testing.clips import Clip
from mmcore.testing.comparisons import TOLERANCE, compare_prompts, unread
from mmcore.testing.engines import Reply, fresh_engine
from mmcore.testing.harness import SLOW, Harness
from mmcore.testing.image_faults import image_fault
from mmcore.testing.invariance import expected
from mmcore.testing.lengths import Length
from mmcore.testing.probes import Probe
from mmcore.testing.reach import ONCE, TOKENS, Reach, lengths, named, reach, text_ids
from mmcore.testing.text_faults import text_hints
from mmcore.testing.transformers_reference import TransformersReference
from mmcore.testing.verdicts import DECODER, ENCODER, REFERENCE, CannotRun, Failure

_SPREAD = 200  # positions of the long text that are compared, beside those around each length
_AROUND = range(-4, 40)
# Rounding may tip a close choice of experts at a position or two, which is no fault.
_LEAST_WRONG = 3
_SAMPLED = [
    Clip(frames=frames, rate=rate, fps=fps, num_frames=count)
    for frames, rate in ((50, 10.0), (1001, 29.97), (18_000, 30.0))
    for fps, count in ((None, None), (0.7, None), (None, 4))
]


def against_transformers(harness: Harness, class_name: str) -> str:
    comparison = _Comparison(harness)
    harness.release()
    return comparison.run(class_name)


class _Comparison:
    def __init__(self, harness: Harness) -> None:
        self._harness, engine = harness, fresh_engine(harness)
        # No processor has a low-detail mode.
        self._replies = {
            probe: reply
            for probe, reply in expected(harness).items()
            if probe.parts and not any(picture.low_detail for picture in probe.pictures)
        }
        self._prompts = {probe: engine.prompt(probe) for probe in self._replies}
        self._chat, self._unread = engine.has_chat_template, unread(harness)
        # As long as any prompt with an image, so that a fault of length is not put down to that.
        longest = max((len(prompt.token_ids) for prompt in self._prompts.values()), default=0)
        self._reach = reach(harness, ONCE, longest + TOKENS)
        self._text = Probe(ids=text_ids(harness, self._reach.tokens))
        prompt = engine.prompt(self._text)
        [self._text_reply] = engine.run([prompt], str(self._text), score_prompt=True)
        self._boundaries = Boundaries(harness, self._prompts, self._text)
        self._no_processor: CannotRun | None = None

    def run(self, class_name: str) -> str:
        folder, settings = (
            self._harness.family.checkpoint.folder,
            self._harness.args.mm_processor_kwargs,
        )
        with self._in_reference(f"loading {class_name}"):
            import transformers

            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()
            self._model = TransformersReference(folder, class_name, mm_processor_kwargs=settings)
        aside = ""
        try:
            self._compare_text()
        except CannotRun as error:  # it may have memory for the shorter prompts
            missed = dict.fromkeys(self._reach.passed, "the reference failed")
            self._reach = Reach(0, (), {**missed, **self._reach.missed})
            aside = f"\nThe longest text was not compared, because {error}"
        count, videos = len(self._replies), [probe for probe in self._replies if probe.clips]
        for probe in self._replies:
            if not probe.clips:
                self._compare(probe)
        try:
            self._compare_videos(videos)
        except CannotRun as error:
            count -= len(videos)
            aside += f"\nVideos were not compared, because {error}"
        whose = f"those of transformers' {class_name}{self._reach}{aside}"
        if self._no_processor:
            why = f"The prompts' ids were not compared, because {self._no_processor}"
            return f"{count} answers equal {whose}\n{why}"
        return f"{count} prompts and answers equal {whose}"

    @contextmanager
    def _in_reference(self, case: str) -> Iterator[None]:
        """No code of the plugin runs in here, so no error is its fault."""
        try:
            with self._harness.track(REFERENCE, case, SLOW):
                yield
        except Failure as failure:
            raise CannotRun(failure.what, case) from None

    def _compare_text(self) -> None:
        """The decoder alone, at positions all along one long prompt and in the answer to it."""
        ids, reply, case = self._text.ids, self._text_reply, str(self._text)
        inputs = {"input_ids": torch.tensor([ids])}
        near = (length.tokens + step for length in self._reach.passed for step in _AROUND)
        spread = range(0, len(ids), -(-len(ids) // _SPREAD))
        positions = sorted(p for p in {*range(TOKENS), *near, *spread} if 0 <= p < len(ids) - 1)
        answer = self._answer(reply)
        with self._in_reference(case):
            ends = range(len(ids) - 1, len(ids) + len(answer))
            rows = self._model.logprobs(inputs, answer, [*positions, *ends])
        gaps = {
            position: max(abs(own - float(row[t])) for t, own in reply.scores[position + 1].items())
            for position, row in zip(positions, rows, strict=False)
        }
        wrong = [position for position, gap in gaps.items() if not gap <= TOLERANCE]
        if len(wrong) >= _LEAST_WRONG:
            raise self._text_failure(gaps, wrong[0])
        if gap := _difference(reply, rows[len(positions) :]):
            past = f", past {named(self._reach.passed)}" if self._reach.passed else ""
            what = f"{gap}, compared with the reference, though the prompt's are right{past}"
            raise Failure(DECODER, what + self._unread, case)

    def _text_failure(self, gaps: Mapping[int, float], first: int) -> Failure:
        # A fault begins too small to count, but well above the noise of the first positions.
        noise = 1e-5 + 10 * min(gaps[0], gaps.get(1, 0))
        for position in sorted((p for p in gaps if p < first), reverse=True):
            if gaps[position] <= noise:
                break
            first = position
        what = f"logprobs differ from the reference's by up to {max(gaps.values()):.3g}"
        behind = [length for length in self._reach.passed if length.tokens <= first]
        case = f"a prompt of {first + 1} token(s) of text"
        if behind:
            what += f", but only from position {first} on, which is past {behind[-1]}"
        elif self._reach.passed and self._short_text_is_right():
            what += f", but only in a prompt that goes past {named(self._reach.passed)}"
            case = str(self._text)
        else:
            what += f", from position {first} on"
        hints = text_hints(self._model, self._boundaries)
        return Failure(DECODER, "".join([what, *(f". {h}" for h in hints), self._unread]), case)

    def _short_text_is_right(self) -> bool:
        probe = next(iter(self._replies), None)
        if probe is None or probe.pictures:
            return False
        inputs = {"input_ids": torch.tensor([self._prompts[probe].token_ids])}
        return not self._answer_difference(probe, inputs)

    def _compare(self, probe: Probe) -> None:
        prompt, case = self._prompts[probe], str(probe)
        inputs = self._inputs(probe, prompt)
        compare_prompts(prompt, inputs["input_ids"][0].tolist(), case)
        try:
            gap = self._answer_difference(probe, inputs)
        except CannotRun as error:
            # Without a processor it is given the plugin's ids, whose placeholders it counts.
            if self._no_processor and re.search("tokens.* not match", error.what):
                raise Failure("mmcore_plan_image", error.what, case) from None
            raise
        if not gap:
            return
        hook, why = DECODER, ""
        if probe.pictures:
            hook, why = image_fault(self._model, inputs, self._boundaries, probe)
        what = f"{gap}, compared with the reference{why and f'. {why}'}"
        if hook.endswith((ENCODER, DECODER, "mmcore_merge")):  # the parts that have weights
            what += self._unread
        raise Failure(hook, what, case)

    def _compare_videos(self, probes: Sequence[Probe]) -> None:
        for clip in _SAMPLED if probes else ():
            ours, theirs = [*self._harness.sample(clip)], self._sampled(clip)
            if theirs is not None and ours != theirs:
                what = f"takes the frames {ours!s:.80}, and the reference {theirs!s:.80}"
                raise Failure("mmcore_sample_frames", what, str(clip))
        for probe in probes:
            with self._in_reference(f"{probe}, in its processor"):
                inputs = self._model.inputs(probe.messages)
            compare_prompts(self._prompts[probe], inputs["input_ids"][0].tolist(), str(probe))
            if gap := self._answer_difference(probe, inputs):
                hook = f"mmcore_plan_video (its positions), mmcore_cut_frames or {ENCODER}"
                what = f"{gap}, compared with the reference, though images are right"
                raise Failure(hook, what, str(probe))

    def _sampled(self, clip: Clip) -> list[int] | None:
        """None if the reference would take every frame, which a plugin need not."""
        with self._in_reference(f"{clip}, in its video processor"):
            from mmcore.testing.transformers_video import sampled_frames

            settings = with_settings(self._harness.args.mm_processor_kwargs or {}, clip.settings)
            return sampled_frames(self._model.video_processor, clip.info, settings)

    def _answer_difference(self, probe: Probe, inputs: Mapping[str, Any]) -> str | None:
        reply, length = self._replies[probe], inputs["input_ids"].shape[1]
        answer = self._answer(reply)
        with self._in_reference(str(probe)):
            if _crosses(lengths(self._harness), length):  # which may change the whole pass
                passes = range(len(answer) + 1)
                rows = torch.stack([self._model.logprobs(inputs, answer[:n])[-1] for n in passes])
            else:
                rows = self._model.logprobs(inputs, answer)
        return _difference(reply, rows)

    def _answer(self, reply: Reply) -> Sequence[int]:
        """The tokens that the reference can be fed."""
        fed = takewhile(lambda token: not self._model.is_placeholder(token), reply.token_ids[:-1])
        return list(fed)

    def _inputs(self, probe: Probe, prompt: Prompt) -> dict[str, Any]:
        images = [picture.draw() for picture in probe.pictures]
        if not self._no_processor:
            marker = self._harness.family.claim.image_marker or ""
            try:
                with self._in_reference(f"{probe}, in its processor"):
                    if self._chat:
                        return self._model.inputs(probe.messages)
                    return self._model.inputs(probe.text(marker), images)
            except CannotRun as error:
                self._no_processor = error
        with self._in_reference(f"{probe}, in its image processor"):
            inputs = self._model.image_inputs(images) if images else {}
            ids = inputs["input_ids"] = torch.tensor([prompt.token_ids])
            model = self._model.model
            for name in {"mm_token_type_ids", "token_type_ids"} if images else ():
                if name in inspect.signature(model.forward).parameters:
                    inputs[name] = (ids == model.config.image_token_id).long()
            return inputs | {"attention_mask": torch.ones_like(ids)}


def _crosses(lengths: Sequence[Length], prompt: int) -> bool:
    return any(prompt <= length.tokens < prompt + TOKENS for length in lengths)


def _difference(ours: Reply, rows: Tensor) -> str | None:
    """`rows` are the reference's logprobs for the first of our tokens."""
    ours = Reply(ours.token_ids[: len(rows)], ours.logprobs[: len(rows)])
    steps = zip(rows, ours.logprobs, strict=True)
    logprobs = [{token: float(row[token]) for token in own} for row, own in steps]
    return ours.difference(Reply(rows.argmax(-1).tolist(), logprobs), TOLERANCE)
