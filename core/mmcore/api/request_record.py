"""All that the frontend knows of one prompt. It gathers its choices' tokens into results."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mmcore.api.choice import Choice
from mmcore.api.logprobs import LogprobsView
from mmcore.engine.request import EngineOutput, Request
from mmcore.log import current_request
from mmcore.outputs import RequestOutput
from mmcore.sampling_params import RequestOutputKind, SamplingParams
from mmcore.tokenizing.base import Tokenizer

if TYPE_CHECKING:
    from mmcore.api.stat_logger import StatLogger


class RequestRecord:
    """It has a lock of its own, so the work on one request holds no other up.

    `wake` is called whenever `take` may have something new. With `packed`, which is for DELTA and
    FINAL_ONLY, results hold the prompt as an array and logprobs as views, in place of lists.
    """

    def __init__(
        self,
        request_id: str,
        text: str | None,
        requests: Sequence[Request],
        tokenizer: Tokenizer,
        stat_logger: StatLogger,
        wake: Callable[[], None] = lambda: None,
        *,
        packed: bool = False,
    ) -> None:
        self.request_id, self.wake = request_id, wake
        self.log_id = current_request.get()  # of the HTTP request that it came with
        self.choices = {r.id: Choice(index, r, tokenizer) for index, r in enumerate(requests)}
        self.params: SamplingParams = requests[0].params
        self._tokenizer, self._stat_logger, self._packed = tokenizer, stat_logger, packed
        prompt: Any = requests[0].prompt if packed else list(requests[0].prompt)
        self._whole = RequestOutput(request_id, text, prompt, None, [], False)
        self._whole.lora_request = requests[0].lora_request
        self._whole.videos = list(requests[0].videos)
        self._prompt_scores: Any = None
        self._unfinished = len(requests)
        self._lock = threading.RLock()  # a finalizer may shut down in the middle of any call

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def has_news(self) -> bool:
        """Whether its output kind reports what has happened so far."""
        awaits_scores = self.params.prompt_logprobs is not None and self._prompt_scores is None
        only_final = self.params.output_kind is RequestOutputKind.FINAL_ONLY
        return self.finished or not (only_final or awaits_scores)

    def unfinished(self) -> list[Choice]:
        return [choice for choice in self.choices.values() if not choice.output.finished()]

    def apply(self, outputs: Iterable[EngineOutput]) -> list[Choice]:
        """Returns the choices that have ended."""
        ended: list[Choice] = []
        with self._lock:
            for output in outputs:
                choice = self.choices[output.request_id]
                if choice.output.finished():
                    continue  # it ended here before the engine heard of that
                choice.in_engine = not output.finish_reason
                error = self._add(choice, output) or output.error
                if choice.output.finished():
                    ended += self._count_ended([choice])
                if error:
                    ended += self.end("error", error)
        return ended

    def end(self, reason: str, error: str | None = None) -> list[Choice]:
        """End the choices that have not ended by themselves, and return them."""
        with self._lock:
            if not (ended := self.unfinished()):
                return []
            self._whole.error = error
            for choice in ended:
                if not error:
                    choice.detokenizer.finish()
                choice.output.finish_reason, choice.changed = reason, True
            return self._count_ended(ended)

    def take(self) -> RequestOutput | None:
        """The result, if there is something new to report."""
        with self._lock:
            choices = self.choices.values()
            if not (self.has_news and any(choice.changed for choice in choices)):
                return None
            if self._prompt_scores is not None and self._whole.prompt_logprobs is None:
                scores = self._prompt_scores
                self._whole.prompt_logprobs = scores if self._packed else list(scores)
            delta = self.params.output_kind is RequestOutputKind.DELTA
            taken = (choice for choice in choices if choice.changed or not delta)
            outputs = [choice.take(only_new=delta, packed=self._packed) for choice in taken]
            return replace(self._whole, outputs=outputs, finished=self.finished)

    def _add(self, choice: Choice, new: EngineOutput) -> str | None:
        """Returns the error, if a plugin's tokenizer fails on this answer."""
        if new.cached_tokens is not None and choice.output.index == 0:
            self._whole.num_cached_tokens = new.cached_tokens
        if new.prompt_logprobs is not None:
            tokenizer = self._tokenizer if self.params.detokenize else None
            self._prompt_scores = LogprobsView(new.prompt_logprobs, tokenizer)
        before, error = len(choice.output.token_ids), None
        try:
            choice.add(new)
        except Exception as cause:
            error = f"The answer could not be decoded: {cause!r}"
        if tokens := len(choice.output.token_ids) - before:
            self._stat_logger.generated(choice, tokens)
        return error

    def _count_ended(self, choices: list[Choice]) -> list[Choice]:
        self._unfinished -= len(choices)
        if self.finished:
            self._stat_logger.finished(self)
        return choices
