"""One of a prompt's `n` answers. It turns the engine's tokens into text, and knows when it ends."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

from mmcore.api.logprobs import LogprobsView
from mmcore.detokenizing.answers import detokenizer_for
from mmcore.detokenizing.repetition import detector_for
from mmcore.engine.request import EngineOutput, Request
from mmcore.engine.scores import PackedScores
from mmcore.outputs import CompletionOutput
from mmcore.step import TokenLogprobs
from mmcore.tokenizing.base import Tokenizer

_MOST_ISOLATED = 256  # tokens; everybody else waits meanwhile


@dataclass(slots=True)
class ChoiceStats:
    """Filled in by the `StatLogger`. Times are by the monotonic clock, and 0 until they happen."""

    arrived: float = 0.0
    queued: float = 0.0
    started: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    finish_reason: str | None = None


class Choice:
    """The engine runs it as a request of its own."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer) -> None:
        params, scored = request.params, request.params.logprobs is not None
        self.request = request
        self.output = CompletionOutput(
            index, "", [], 0.0 if scored else None, [] if scored else None
        )
        self.detokenizer = detokenizer_for(tokenizer, request.prompt, params)
        self.repetition = detector_for(params.repetition_detection)
        self.cached_tokens = 0
        self.changed = False  # since it was last taken
        self.in_engine = True  # until the engine itself ends it
        self.replica: int | None = None  # the one that runs it, or will once it has restarted
        self.suspected = False  # of that replica's last crash
        self.crashes = 0  # that it has been suspected of
        self.stats = ChoiceStats()
        self._tokenizer = tokenizer if params.detokenize else None
        self._untaken_scores = PackedScores() if scored else None
        self._taken_tokens = self._taken_text = 0

    def resumed(self) -> Request:
        """Its request for an engine, with the tokens so far.

        A suspect first runs alone, for a prefill and a decode step, and longer after each crash.
        """
        isolated = min(2**self.crashes, _MOST_ISOLATED) if self.suspected else 0
        params = self.request.params
        if params.stop:  # they may be large, and only the frontend looks for them
            params = copy.copy(params)
            params.stop = []
        output = list(self.output.token_ids)
        return replace(
            self.request, params=params, output=output, isolated_tokens=isolated, lora_request=None
        )

    def add(self, new: EngineOutput) -> None:
        """Any tokens that follow a stop string are dropped."""
        if new.cached_tokens is not None:
            self.cached_tokens = new.cached_tokens
        for place, token_id in enumerate(new.token_ids):
            logprobs = new.logprobs[place] if new.logprobs else None
            is_last = place == len(new.token_ids) - 1
            self._add_token(token_id, logprobs, new.finish_reason if is_last else None)
            if self.output.finished():
                break

    def take(self, *, only_new: bool, packed: bool) -> CompletionOutput:
        output, text = self.output, self.detokenizer.text
        tokens, characters = (self._taken_tokens, self._taken_text) if only_new else (0, 0)
        self._taken_tokens, self._taken_text, self.changed = len(output.token_ids), len(text), False
        taken = replace(output, text=text[characters:], token_ids=output.token_ids[tokens:])
        if self._untaken_scores is not None and output.logprobs is not None:
            new: Any = LogprobsView(self._untaken_scores, self._tokenizer)
            self._untaken_scores = PackedScores()
            if not (packed or only_new):
                new = output.logprobs = [*output.logprobs, *new]
            taken.logprobs = new if packed else list(new)
        self.detokenizer.add_parts(taken, only_new=only_new)
        return taken

    def _add_token(self, token_id: int, logprobs: TokenLogprobs | None, reason: str | None) -> None:
        params, output, detokenizer = self.request.params, self.output, self.detokenizer
        self.changed = True
        output.token_ids.append(token_id)
        if logprobs and self._untaken_scores is not None:
            self._untaken_scores.extend([logprobs])
            output.cumulative_logprob = (output.cumulative_logprob or 0) + logprobs[0][1]
        is_stop_token = reason == "stop"
        if params.detokenize and (params.include_stop_str_in_output or not is_stop_token):
            detokenizer.add(token_id, may_stop=len(output.token_ids) > params.min_tokens)
        loops = self.repetition is not None and self.repetition.add(token_id)
        if detokenizer.stopped_by is not None:
            output.finish_reason, output.stop_reason = "stop", detokenizer.stopped_by
        elif reason:
            detokenizer.finish()
            output.finish_reason = reason
            output.stop_reason = token_id if token_id in (params.stop_token_ids or ()) else None
        elif loops and len(output.token_ids) >= params.min_tokens:
            detokenizer.finish()
            output.finish_reason, output.stop_reason = "repetition", "repetition_detected"
