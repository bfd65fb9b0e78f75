"""Compiles a grammar once in a process of its own, before an engine sees it.

A short grammar can take minutes or gigabytes to compile, and a long chain of rules overflows the
compiler's stack. A thread could be neither stopped nor survived.
"""

from __future__ import annotations

import json
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mmcore.errors import Overloaded
from mmcore.grammar.vocabulary import Vocabulary

_COMPILE_SECONDS = 0.5  # of processor time; an engine spends as much between two steps
_PATIENCE_SECONDS = 60
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than any thread of an engine has
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_TOO_COMPLEX = "it is too large or too deeply nested to compile quickly"


class UnusableGrammar(ValueError):
    pass


@dataclass(frozen=True)
class Trial:
    parts: list[dict[str, Any]]
    vocabulary_size: int
    special_tokens: dict[int, bytes]
    eos_token_id: int

    def run(self) -> str:
        """The grammar as an engine takes it. Raises UnusableGrammar."""
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            child = subprocess.run(
                [sys.executable, "-m", __name__],
                input=pickle.dumps(self),
                capture_output=True,
                env={**os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "1"},
                timeout=_PATIENCE_SECONDS,
                start_new_session=True,
            )
        except (subprocess.TimeoutExpired, OSError) as error:
            raise Overloaded("The machine is too busy to compile a grammar. Try again.") from error
        if child.returncode < 0:
            raise UnusableGrammar(_TOO_COMPLEX)
        if child.returncode:
            raise RuntimeError(f"The grammar compiler failed: {child.stderr[-300:]!r}")
        grammar, problem = json.loads(child.stdout)
        if problem:
            raise UnusableGrammar(problem)
        return str(grammar)

    def stand_in_vocabulary(self) -> Vocabulary:
        """Single bytes, and the special tokens, which a grammar may name."""
        tokens, single = [b""] * max(self.vocabulary_size, 256 + len(self.special_tokens)), 0
        for token in range(len(tokens)):
            if token in self.special_tokens:
                tokens[token] = self.special_tokens[token]
            elif single < 256:
                tokens[token], single = bytes([single]), single + 1
        return Vocabulary(tokens, [*self.special_tokens], self.eos_token_id)


def _converted(part: dict[str, Any]) -> dict[str, Any]:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if (regex := part.pop("regex", None)) is not None:
        part["lark_grammar"] = f"start: /{regex_to_lark(regex)}/" if regex else 'start: ""'
    if (source := part.pop("lark_or_gbnf", None)) is not None:
        part["lark_grammar"] = gbnf_to_lark(source) if _GBNF_RULE.search(source) else source
    return part


def _compile(trial: Trial) -> tuple[str, str]:
    """The grammar, and what is wrong with it."""
    from llguidance import LLMatcher, LLParserLimits

    tokenizer = trial.stand_in_vocabulary().for_llguidance()
    signal.setitimer(signal.ITIMER_PROF, _COMPILE_SECONDS)
    try:
        parts = [*map(_converted, trial.parts)]
        grammar = json.dumps({"grammars": parts}, ensure_ascii=False)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    except Exception as error:  # the GBNF converter raises plain Exception
        return "", str(error)
    if not matcher.is_error() and not any(matcher.compute_bitmask()):
        return "", "no text matches it"
    signal.setitimer(signal.ITIMER_PROF, 0)
    return grammar, matcher.get_error() or "; ".join(matcher.get_grammar_warnings())


def _main() -> None:
    for limit, most in ((resource.RLIMIT_DATA, _MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # it is already lower
            resource.setrlimit(limit, (most, most))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        print(json.dumps(thread.submit(_compile, pickle.load(sys.stdin.buffer)).result()))


if __name__ == "__main__":
    _main()
