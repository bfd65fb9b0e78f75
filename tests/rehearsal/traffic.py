"""Starts one scenario's engine and serves its requests: traffic.py SCENARIO SCRATCH_FOLDER"""

import random
import sys
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmcore import LLM, LoRARequest, SamplingParams
from mmcore.sampling_params import StructuredOutputsParams
from mmcore.tokenizing.base import ChatOptions
from rehearsal.published import checkpoint
from rehearsal.scenarios import SCENARIOS, Scenario
from rehearsal.steady_load import Load, SteadyLoad
from rehearsal.watch import fault
from rehearsal.weight_files import write_adapter, write_quantised_pixtral

_SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 5},
    {"top_k": 40, "min_p": 0.05, "seed": 1},
    {"frequency_penalty": 0.5, "logit_bias": {5: 2.0}, "min_tokens": 2},
]
_PHOTOS = [(640, 480), (2048, 1536), (300, 1200), (64, 64)]
_MOST_MIXED_LAUNCHES = 39


def start(scenario: Scenario, scratch: Path) -> LLM:
    folder, settings = checkpoint(scenario.model, scratch), dict(scenario.settings)
    if scenario.stored_as:
        write_quantised_pixtral(folder, scenario.stored_as)
    else:
        settings["load_format"] = "dummy"
    if scenario.drafts:
        settings["speculative_config"] = {"method": scenario.drafts, "adaptive": False}
    elif scenario.budgets:  # see steady_load.py
        settings["speculative_config"] = "grammar"
    return LLM(str(folder), enable_lora=scenario.adapters, **settings)


class Traffic:
    def __init__(self, llm: LLM, adapters: Sequence[LoRARequest]) -> None:
        self._llm, self._adapters = llm, cycle([None, *adapters])
        self._capacity = llm._frontend.worker_info.capacity
        self._family, self._random = llm._frontend.family, random.Random(0)

    def lone_chat(self) -> None:
        self._serve([self._about(_PHOTOS[0])], [_params(8)])

    def crowd(self) -> None:
        """More requests than can run, with full steps and the largest images: the worst memory."""
        capacity, pick = self._capacity, self._random.randint
        prompts = [self._text(pick(8, 60)) for _ in range(capacity.sequences + 24)]
        prompts[-20] = self._text(min(capacity.step_tokens * 3 // 2, capacity.context - 32))
        prompts[-16:-12] = map(self._about, _PHOTOS)
        prompts[-8] = self._about(_PHOTOS[3], _PHOTOS[3])
        params = [_params(pick(6, 20), **_SAMPLING[n % 5]) for n in range(len(prompts))]
        params[1] = _params(6, prompt_logprobs=2)
        self._serve(prompts, params)

    def latecomers(self) -> None:
        """Short prompts start as others end, so some mixed steps are small enough for a graph."""
        count = self._capacity.sequences + 4
        lengths = [3 + n if n < 4 else 12 for n in range(count)]
        self._serve([self._text(3) for _ in lengths], [*map(_params, lengths)])

    def video(self) -> None:
        frames = np.random.default_rng(0).integers(256, size=(24, 360, 640, 3), dtype=np.uint8)
        video = frames, {"fps": 2, "do_sample_frames": False}
        prompt = {"prompt": self._family.claim.video_marker, "multi_modal_data": {"video": video}}
        self._serve([self._text(8), prompt], [_params(24), _params(4)])

    def grammar(self) -> None:
        """Among enough others that no step has drafts."""
        constrained = _params(8, structured_outputs=StructuredOutputsParams(regex="[!-~]+"))
        self._serve([self._text(8) for _ in range(80)], [constrained, _params(8)] * 40)

    def _text(self, tokens: int) -> dict[str, Any]:
        return {"prompt_token_ids": self._random.choices(range(100, 250), k=tokens)}

    def _about(self, *sizes: tuple[int, int]) -> dict[str, Any]:
        if not self._family.takes_images:
            return self._text(600)
        noise = (Image.frombytes("RGB", (16, 16), self._random.randbytes(768)) for _ in sizes)
        images = [small.resize(size) for small, size in zip(noise, sizes, strict=True)]
        content = [{"type": "image_pil", "image_pil": image} for image in images]
        return {"role": "user", "content": [*content, {"type": "text", "text": "Describe it."}]}

    def _serve(self, prompts: Sequence[dict[str, Any]], params: Sequence[SamplingParams]) -> None:
        """Each is a prompt or a chat's one message. They go in one call, which `chat` cannot do."""
        builder = self._llm._frontend.prompts

        def build(one: dict[str, Any], **limits: Any) -> Any:
            if "role" in one:
                return builder.from_messages([one], ChatOptions(), **limits)
            return builder.from_input(one, **limits)

        adapters = [next(self._adapters) for _ in prompts]
        results = self._llm._run(prompts, build, params, False, lora_request=adapters)
        for result, own in zip(results, params, strict=True):
            answer = result.outputs[0]
            if len(answer.token_ids) != own.max_tokens:
                fault(f"A request ended early ({answer.finish_reason}): {result.error}")


def _params(tokens: int, **settings: Any) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, ignore_eos=True, **settings)


def check_budgets(llm: LLM) -> None:
    def cost(load: Load, steps: int) -> Any:
        running = SteadyLoad(llm.llm_engine, load)
        measured = running.measure(steps)
        running.end()
        return measured

    for streams, prefill in (8, 64), (250, 200):
        mixed = cost(Load(streams, 100, {"top_p": 0.9}, prefill), 8)
        what = f"{streams} streams and a prefill of {prefill}"
        print(f"  {what}: {mixed.launches:.0f} launches a step")
        if mixed.launches > _MOST_MIXED_LAUNCHES:
            fault(f"A step of {what} makes {mixed.launches:.0f} launches.")
    # Each crosses as many pages' ends as the other.
    page, penalty = llm._frontend.worker_info.capacity.block_size, {"repetition_penalty": 1.1}
    short, long = (cost(Load(32, n, penalty), 2 * page).uploaded_bytes for n in (100, 6500))
    print(f"  32 streams upload {short:.0f} bytes a step after 100 tokens, {long:.0f} after 6500")
    if long > short:
        fault("A decode step's uploads grow with the prompts.")


def main() -> None:
    scenario, scratch = SCENARIOS[sys.argv[1]], Path(sys.argv[2])
    llm, adapters = start(scenario, scratch), []
    if room := llm._frontend.worker_info.adapter_room:
        targets = {"decoder": r"language_model.*_proj$", "both": r"\.[qv]_proj$"}
        adapters = [write_adapter(scratch / name, room, own) for name, own in targets.items()]
    traffic = Traffic(llm, adapters)
    traffic.lone_chat()
    traffic.crowd()
    traffic.latecomers()
    if scenario.video:
        traffic.video()
    if scenario.grammar:
        traffic.grammar()
    if scenario.budgets:
        check_budgets(llm)


if __name__ == "__main__":
    main()
