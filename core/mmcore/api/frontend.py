"""What every kind of engine does on the caller's side: claims the checkpoint, prepares prompts."""

from __future__ import annotations

from concurrent.futures import wait
from dataclasses import replace
from typing import Any

from mmcore.args import EngineArgs
from mmcore.background import in_background
from mmcore.engine.request import Request
from mmcore.errors import InvalidRequest, StartupError
from mmcore.family import Family, Source
from mmcore.family.formats import note_missing_formats
from mmcore.inputs.admission import Admission, Origin
from mmcore.inputs.budget import Reservations
from mmcore.inputs.image_pipeline import ImagePipeline
from mmcore.inputs.image_work import ImageWork
from mmcore.inputs.prompts import Prompt, PromptBuilder
from mmcore.inputs.video_pipeline import VideoPipeline
from mmcore.log import logger, show_logs
from mmcore.progress import showing_progress
from mmcore.sampling_params import SamplingParams
from mmcore.step import WorkerInfo

_LEAST_CLAIM_SECONDS = 30


def open_family(args: EngineArgs) -> Family:
    show_logs()
    for notice in args.notices():
        logger.info("%s", notice)
    with showing_progress(lambda: "the download of the model's settings"):
        source, hook = Source.locate(args), "mmcore_claim"

    def claim() -> Family:
        nonlocal hook
        family, hook = Family(args, source), "mmcore_load_tokenizer"
        family.tokenizer  # noqa: B018  # if it is broken, say so before loading the weights
        hook = "mmcore_tool_format"
        family.tool_format  # noqa: B018
        hook = "mmcore_thinking_format"
        note_missing_formats(args, family)
        return family

    claiming, seconds = in_background(claim), max(args.step_timeout, _LEAST_CLAIM_SECONDS)
    with showing_progress(lambda: f"the plugins' {hook}"):
        claimed = wait([claiming], seconds).done
    if not claimed:
        raise StartupError(
            f"A plugin's {hook} did not return within {seconds:g} s. If the machine is only slow, "
            f"raise --step-timeout."
        )
    family = claiming.result()
    family.sampling_defaults  # noqa: B018  # likewise
    return family


class Frontend:
    """Turns prompts into the engine's requests. May be used from any thread."""

    def __init__(
        self, args: EngineArgs, family: Family, worker: WorkerInfo, work: ImageWork
    ) -> None:
        self.family, self.worker_info = family, worker
        self.window = 2 * worker.capacity.sequences  # requests that keep one engine busy
        self.images = ImagePipeline(work, args.max_image_pixels)
        self.videos = VideoPipeline(work, worker.capacity, self.images.decoding)
        media = self.images, self.videos
        self.prompts = PromptBuilder(args, family, *media, worker.capacity.context)
        self.admission = Admission(args, family, worker, *media)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """What the generation config recommends, but for the length of an answer."""
        return self.family.sampling_defaults.settings

    def prepare(
        self,
        prompt: Any,
        params: SamplingParams,
        reservations: Reservations | None = None,
        origin: Origin | None = None,
        lora_request: Any = None,
    ) -> tuple[Prompt, list[Request]]:
        if not isinstance(params, SamplingParams):
            raise InvalidRequest(f"Expected SamplingParams, not {type(params).__name__}.")
        built = self.prompts.from_input(prompt, reservations, max_tokens=params.max_tokens)
        if lora_request is not None:
            built = replace(built, lora_request=lora_request)
        return built, self.admission.admit(built, params.clone(), reservations, origin)
