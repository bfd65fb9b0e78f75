"""What every kind of engine does on the caller's side: prompts in, answers out."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import wait
from typing import Any

from mmcore.api.answers import Answer
from mmcore.args import EngineArgs
from mmcore.background import in_background
from mmcore.engine.request import EngineOutput, Request
from mmcore.errors import InvalidRequest, StartupError
from mmcore.family import Family, Source
from mmcore.inputs.admission import Admission
from mmcore.inputs.budget import Reservations
from mmcore.inputs.image_pipeline import ImagePipeline
from mmcore.inputs.image_work import ImageWork
from mmcore.inputs.prompts import Prompt, PromptBuilder
from mmcore.log import logger, show_logs
from mmcore.sampling_params import SamplingParams
from mmcore.step import WorkerInfo

_LEAST_CLAIM_SECONDS = 30
_PUBLISHED_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def open_family(args: EngineArgs) -> Family:
    show_logs()
    for notice in args.notices():
        logger.info("%s", notice)
    source, hook = Source.locate(args), "mmcore_claim"

    def claim() -> Family:
        nonlocal hook
        family, hook = Family(args, source), "mmcore_load_tokenizer"
        family.tokenizer  # noqa: B018  # if it is broken, say so before loading the weights
        hook = "mmcore_tool_format"
        family.tool_format  # noqa: B018
        return family

    claiming, seconds = in_background(claim), max(args.step_timeout, _LEAST_CLAIM_SECONDS)
    if not wait([claiming], seconds).done:
        raise StartupError(
            f"A plugin's {hook} did not return within {seconds:g} s. If the machine is only slow, "
            f"raise --step-timeout."
        )
    return claiming.result()


class Frontend:
    """`prompts` and `prepare` may be used from any thread; the rest from one at a time."""

    def __init__(
        self, args: EngineArgs, family: Family, worker: WorkerInfo, work: ImageWork
    ) -> None:
        self.family, self.worker = family, worker
        self.images = ImagePipeline(work, args.max_image_pixels)
        self.prompts = PromptBuilder(args, family, self.images, worker.capacity.context)
        self.admission = Admission(args, family, worker, self.images)
        self.answers: dict[str, Answer] = {}
        self._by_engine_id: dict[int, Answer] = {}

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """What the checkpoint's generation_config.json recommends, as vLLM applies it."""
        published = self.family.generation_config
        return {
            key: published[key] for key in _PUBLISHED_DEFAULTS if published.get(key) is not None
        }

    def prepare(
        self, prompt: Any, params: SamplingParams, reservations: Reservations | None = None
    ) -> tuple[Prompt, list[Request]]:
        if not isinstance(params, SamplingParams):
            raise InvalidRequest(f"Expected SamplingParams, not {type(params).__name__}.")
        built = self.prompts.from_input(prompt, reservations)
        return built, self.admission.admit(built, params.clone(), reservations)

    def open(self, request_id: str, prompt: Prompt, requests: list[Request]) -> Answer:
        if request_id in self.answers:
            raise InvalidRequest(f"The request id {request_id!r} is in use. Choose another.")
        answer = Answer(request_id, prompt.text, requests, self.family.tokenizer)
        self.answers[request_id] = answer
        self._by_engine_id |= {request.id: answer for request in requests}
        return answer

    def apply(self, updates: Iterable[EngineOutput]) -> tuple[list[Answer], list[int]]:
        """Returns the answers that moved, and the requests that the engine should drop."""
        moved: dict[str, Answer] = {}
        ended: list[int] = []
        for update in updates:
            if answer := self._by_engine_id.get(update.request_id):
                try:
                    here = answer.apply(update)
                except Exception as error:  # a plugin's tokenizer failed on this answer alone
                    here = answer.end("error", f"The answer could not be decoded: {error!r}")
                ended += here
                self._forget(answer, [*here, update.request_id] if update.finish_reason else here)
                moved[answer.request_id] = answer
        return list(moved.values()), ended

    def end(self, request_id: str, reason: str, error: str | None = None) -> list[int]:
        """Returns the requests that the engine should drop."""
        answer = self.answers.get(request_id)
        if answer is None:
            return []
        ended = answer.end(reason, error)
        self._forget(answer, ended)
        return ended

    def _forget(self, answer: Answer, engine_ids: list[int]) -> None:
        for engine_id in engine_ids:
            self._by_engine_id.pop(engine_id, None)
        if engine_ids and answer.finished:
            del self.answers[answer.request_id]
