"""Collects the engine's updates into results: text, stop strings and logprobs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mmcore.detokenizing.tool_calls import ToolCallDetokenizer, detokenizer_for
from mmcore.engine.request import EngineOutput, Request
from mmcore.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from mmcore.sampling_params import RequestOutputKind, SamplingParams
from mmcore.step import Scores
from mmcore.tokenizing.base import Tokenizer


class _Choice:
    def __init__(self, index: int, request: Request, tokenizer: Tokenizer) -> None:
        scored = request.params.logprobs is not None
        self.request = request
        self.output = CompletionOutput(
            index, "", [], 0.0 if scored else None, [] if scored else None
        )
        self.detokenizer = detokenizer_for(tokenizer, request.prompt, request.params)
        self.changed = False
        self._taken_tokens = self._taken_text = 0
        self._taken_arguments: dict[int, int] = {}  # characters, by call

    def take(self, *, only_new: bool) -> CompletionOutput:
        output, text = self.output, self.detokenizer.text
        tokens, characters = (self._taken_tokens, self._taken_text) if only_new else (0, 0)
        self._taken_tokens, self._taken_text, self.changed = len(output.token_ids), len(text), False
        logprobs = None if output.logprobs is None else output.logprobs[tokens:]
        taken = replace(
            output, text=text[characters:], token_ids=output.token_ids[tokens:], logprobs=logprobs
        )
        if isinstance(self.detokenizer, ToolCallDetokenizer):
            taken.tool_calls = self._take_calls(self.detokenizer.calls, only_new)
        return taken

    def _take_calls(self, calls: list[ToolCall], only_new: bool) -> list[ToolCall]:
        taken = self._taken_arguments if only_new else {}
        self._taken_arguments = {call.index: len(call.arguments) for call in calls}
        rests = ((call, call.arguments[taken.get(call.index, 0) :]) for call in calls)
        return [replace(call, arguments=rest) for call, rest in rests if rest]


class Answer:
    """One prompt's `n` choices, as they grow."""

    def __init__(
        self, request_id: str, text: str | None, requests: Sequence[Request], tokenizer: Tokenizer
    ) -> None:
        self.request_id = request_id
        self._tokenizer = tokenizer
        self._params: SamplingParams = requests[0].params
        self._choices = {r.id: _Choice(index, r, tokenizer) for index, r in enumerate(requests)}
        self._whole = RequestOutput(request_id, text, list(requests[0].prompt), None, [], False)

    @property
    def finished(self) -> bool:
        return not self.unfinished()

    def unfinished(self) -> list[int]:
        return [key for key, choice in self._choices.items() if not choice.output.finished()]

    def resumable(self) -> list[Request]:
        """Its unfinished requests, with the tokens that they have produced."""
        choices = map(self._choices.__getitem__, self.unfinished())
        return [replace(c.request, output=list(c.output.token_ids)) for c in choices]

    def apply(self, update: EngineOutput) -> list[int]:
        """Returns the requests that ended here, which the engine has yet to hear of."""
        choice = self._choices[update.request_id]
        if choice.output.finished():
            return []
        if update.token_id is None:
            return self.end("error", update.error)
        if update.cached_tokens is not None and choice.output.index == 0:
            self._whole.num_cached_tokens = update.cached_tokens
        if update.prompt_scores is not None:
            self._whole.prompt_logprobs = [
                self._logprobs(s) if s else None for s in update.prompt_scores
            ]
        self._add_token(choice, update, update.token_id)
        return [update.request_id] if choice.output.finished() and not update.finish_reason else []

    def end(self, reason: str, error: str | None = None) -> list[int]:
        ended = self.unfinished()
        self._whole.error = error
        for choice in map(self._choices.__getitem__, ended):
            if not error:
                choice.detokenizer.finish()
            choice.output.finish_reason, choice.changed = reason, True
        return ended

    def take(self) -> RequestOutput | None:
        """The result, if there is something new that this request's output kind reports."""
        kind, choices, finished = self._params.output_kind, self._choices.values(), self.finished
        if not any(choice.changed for choice in choices):
            return None
        awaits_prompt_scores = (
            self._params.prompt_logprobs is not None and not self._whole.prompt_logprobs
        )
        if not finished and (kind is RequestOutputKind.FINAL_ONLY or awaits_prompt_scores):
            return None
        delta = kind is RequestOutputKind.DELTA
        outputs = [c.take(only_new=delta) for c in choices if c.changed or not delta]
        return replace(self._whole, outputs=outputs, finished=finished)

    def _add_token(self, choice: _Choice, update: EngineOutput, token_id: int) -> None:
        params, output, detokenizer = self._params, choice.output, choice.detokenizer
        choice.changed = True
        output.token_ids.append(token_id)
        if update.scores and output.logprobs is not None:
            output.logprobs.append(self._logprobs(update.scores))
            output.cumulative_logprob = (output.cumulative_logprob or 0) + update.scores[0][1]
        is_stop_token = update.finish_reason == "stop"
        if params.detokenize and (params.include_stop_str_in_output or not is_stop_token):
            detokenizer.add(token_id, may_stop=len(output.token_ids) > params.min_tokens)
        if detokenizer.stopped_by is not None:
            output.finish_reason, output.stop_reason = "stop", detokenizer.stopped_by
        elif update.finish_reason:
            detokenizer.finish()
            output.finish_reason = update.finish_reason
            output.stop_reason = token_id if token_id in (params.stop_token_ids or ()) else None

    def _logprobs(self, scores: Scores) -> dict[int, Logprob]:
        entries: dict[int, Logprob] = {}
        for token_id, logprob, rank in scores:
            text = self._tokenizer.token_bytes(token_id).decode(errors="replace")
            entries.setdefault(
                token_id, Logprob(logprob, rank, text if self._params.detokenize else None)
            )
        return entries
