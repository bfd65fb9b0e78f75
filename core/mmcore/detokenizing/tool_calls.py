"""Reads a constrained answer's tokens as exactly the text that its grammar saw, and as calls."""

from __future__ import annotations

import codecs
import re
import secrets
import string
from collections.abc import Sequence

from mmcore.detokenizing.detokenizer import Detokenizer, IncrementalDecoder
from mmcore.grammar.constraint import CallSyntax, Constraint, constraint_of
from mmcore.outputs import ToolCall
from mmcore.sampling_params import SamplingParams
from mmcore.tokenizing.base import Tokenizer

_BEFORE_ARGUMENTS = re.compile(r'"name": ?"([^"]+)", "[^"]+": $')
_ID_LENGTH = 9  # the only length that some chat formats take back


def detokenizer_for(
    tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams
) -> Detokenizer:
    constraint, skip = constraint_of(params), params.skip_special_tokens
    if not constraint:
        return Detokenizer(IncrementalDecoder(tokenizer, prompt, skip), params)
    decoder = _ExactDecoder(tokenizer, constraint, skip)
    if constraint.calls:
        return ToolCallDetokenizer(decoder, params, constraint.calls)
    return Detokenizer(decoder, params)


class _ExactDecoder:
    """Joins the tokens' bytes, because a tokenizer's own decoding may drop or tidy spaces."""

    def __init__(self, tokenizer: Tokenizer, constraint: Constraint, skip_special: bool) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._stops = constraint.stop_token_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token_id: int) -> str:
        if token_id in self._stops or (self._skip_special and self._tokenizer.is_special(token_id)):
            return ""
        return self._utf8.decode(self._tokenizer.token_bytes(token_id))

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


class ToolCallDetokenizer(Detokenizer):
    """`text` is what comes before the calls, and stop strings apply only to that."""

    def __init__(self, decoder: _ExactDecoder, params: SamplingParams, syntax: CallSyntax) -> None:
        super().__init__(decoder, params)
        self.calls: list[ToolCall] = []
        self._marker_id, self._in_calls = syntax.marker_id, syntax.forced
        self._prefixes = syntax.prefixes  # those that the answer may still turn out to start with
        self._pending = ""
        self._depth, self._in_string, self._escaped = 0, False, False

    def add(self, token_id: int, *, may_stop: bool = True) -> None:
        if token_id == self._marker_id:
            self.finish()
            self._in_calls = True
            return
        new = self._decoder.add(token_id)
        if self._in_calls:
            self._read_calls(new)
            return
        start, self._pending = self._pending + new, ""
        self._prefixes = tuple(
            h for h in self._prefixes if h.startswith(start) or start.startswith(h)
        )
        if not self._prefixes:
            self._extend(start, may_stop)
        elif start.startswith(self._prefixes):
            self._in_calls = True
            self._read_calls(start)
        else:
            self._pending = start

    def finish(self) -> None:
        if not self._in_calls:
            held, self._pending = self._pending, ""
            if held:
                self._extend(held, may_stop=True)
            super().finish()

    def _read_calls(self, text: str) -> None:
        """The grammar guarantees the syntax, so it is enough to find where arguments end."""
        for character in text:
            if not self._depth:
                head = _BEFORE_ARGUMENTS.search(self._pending) if character == "{" else None
                if not head:
                    self._pending += character
                    continue
                self.calls.append(ToolCall(len(self.calls), _new_id(), head[1], ""))
                self._pending = ""
            self.calls[-1].arguments += character
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            else:
                self._depth += (character == "{") - (character == "}")


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
