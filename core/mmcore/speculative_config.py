"""What `--speculative-config` asks for."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mmcore.compat.rules import as_flag, suggestion
from mmcore.errors import StartupError

# The model in fewer bits; its multi-token head; look-ups in the request; tokens a grammar forces.
Source = Literal["self", "mtp", "ngram", "grammar"]
SOURCES: frozenset[Source] = frozenset(("self", "mtp", "ngram", "grammar"))

MOST_DRAFTS = 15


@dataclass(frozen=True)
class Speculation:
    sources: frozenset[Source] = SOURCES  # none turns drafting off
    named: bool = False  # by the user, so each is used even where it would not be by default
    most_drafts: int | None = None  # for one request in one step, up to MOST_DRAFTS
    shortest_match: int = 1  # of a look-up, in tokens
    longest_match: int = 8
    most_requests: int | None = None  # a step with more drafts nothing
    adaptive: bool = True  # otherwise it drafts all that it may, whatever that earns


_METHODS: dict[str, frozenset[Source]] = {
    "auto": SOURCES,
    "none": frozenset(),
    "self": frozenset(("self", "ngram", "grammar")),
    "mtp": frozenset(("mtp", "ngram", "grammar")),
    "ngram": frozenset(("ngram", "grammar")),
    "grammar": frozenset(("grammar",)),
}
_LOOK_UPS = ("ngram", "[ngram]", "ngram_gpu", "suffix")  # vLLM's methods, also written as models
_COUNTS = (
    *("num_speculative_tokens", "disable_by_batch_size"),
    *("prompt_lookup_min", "prompt_lookup_max"),
)
_KEYS = ("method", "model", "adaptive", *_COUNTS)
_FLAG_OF_KEY = {
    "method": "spec_method",
    "model": "spec_model",
    "num_speculative_tokens": "spec_tokens",
}
_EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 4}'


def read_speculation(config: Any, **flags: Any) -> tuple[Speculation, list[str]]:
    """The settings, and a notice for each part of them that has no effect.

    `flags` are spec_method, spec_model and spec_tokens. Drafts change no answer, so what cannot be
    honoured is never refused.
    """
    keys = _keys(config)
    spelled = {key: f"--speculative-config.{key}" for key in keys}
    for key, flag in _FLAG_OF_KEY.items():
        if (value := flags.get(flag)) is not None:
            if keys.setdefault(key, value) != value:
                raise StartupError(
                    f"{as_flag(flag)} is {value!r}, but {spelled[key]} is {keys[key]!r}. "
                    f"Give only one of them."
                )
            spelled[key] = as_flag(flag)
    _check(keys, spelled)
    method = keys.get("method", keys.get("model", "auto"))
    sources = _sources(method, spelled) if "method" in keys or method in _LOOK_UPS else None
    if sources is None and keys.keys() & {"method", "model"}:
        # The other keys were tuned for that method, so they go with it.
        key = "method" if "method" in keys else "model"
        return Speculation(), [
            f"{spelled[key]} {method} has no effect: the methods are {', '.join(_METHODS)}, and "
            f"none loads a second model. Drafting is as by default.{suggestion(method, _METHODS)}"
        ]
    most = keys.get("num_speculative_tokens")
    shortest = keys.get("prompt_lookup_min") or Speculation.shortest_match
    settings = Speculation(
        sources=frozenset() if most == 0 else SOURCES if sources is None else sources,
        named=method != "auto",
        most_drafts=min(most, MOST_DRAFTS) if most else None,
        shortest_match=shortest,
        longest_match=keys.get("prompt_lookup_max") or max(shortest, Speculation.longest_match),
        most_requests=keys.get("disable_by_batch_size") or None,
        adaptive=keys.get("adaptive", True),
    )
    return settings, _notices(keys, spelled)


def _keys(config: Any) -> dict[str, Any]:
    if isinstance(config, str) and config.lstrip().startswith(("{", '["')):
        try:
            config = json.loads(config)
        except ValueError as error:
            raise StartupError(
                f"--speculative-config is not valid JSON: {error}. Write it as '{_EXAMPLE}'."
            ) from None
    if isinstance(config, bool):  # YAML reads on and off so
        config = "auto" if config else "none"
    if config is None or config == "":
        return {}
    if isinstance(config, str | list | tuple):
        return {"method": config}
    if not isinstance(config, Mapping):
        raise StartupError(
            f"--speculative-config is {config!r}. Give a method, such as none, or a JSON object, "
            f"such as '{_EXAMPLE}'."
        )
    return {str(key).replace("-", "_"): v for key, v in config.items() if v is not None}


def _check(keys: dict[str, Any], spelled: Mapping[str, str]) -> None:
    """Also turns counts that were written as 4.0 or "4" into integers, as vLLM does."""
    for key in keys.keys() & _COUNTS:
        digits = str(keys[key]).removesuffix(".0")
        if not digits.isdecimal():
            raise StartupError(
                f"{spelled[key]} must be a whole number, 0 or more, not {keys[key]!r}."
            )
        keys[key] = int(digits)
    if "model" in keys:
        keys["model"] = str(keys["model"])
    if not isinstance(keys.get("adaptive", True), bool):
        raise StartupError(f"{spelled['adaptive']} is true or false, not {keys['adaptive']!r}.")
    shortest, longest = keys.get("prompt_lookup_min", 0), keys.get("prompt_lookup_max")
    if longest and shortest > longest:
        raise StartupError(
            f"{spelled['prompt_lookup_min']} is {shortest}, which is above prompt_lookup_max, "
            f"{longest}. Lower the first or raise the second."
        )


def _sources(method: Any, spelled: Mapping[str, str]) -> frozenset[Source] | None:
    """None for a method that is not implemented."""
    if isinstance(method, str):
        name = method.lower()
        name = "ngram" if name in _LOOK_UPS else "mtp" if name.endswith("_mtp") else name
        return _METHODS.get(name)
    if isinstance(method, list | tuple) and all(str(one) in SOURCES for one in method):
        return frozenset(method)
    raise StartupError(
        f"{spelled['method']} is {method!r}. Give one of {', '.join(_METHODS)}, or a list of "
        f"sources from {', '.join(sorted(SOURCES))}."
    )


def _notices(keys: Mapping[str, Any], spelled: Mapping[str, str]) -> list[str]:
    notices = [
        f"{spelled[key]} has no effect: drafting has no such setting.{suggestion(key, _KEYS)}"
        for key in keys
        if key not in _KEYS
    ]
    if "model" in keys and keys["model"] not in _LOOK_UPS:
        notices.append(f"{spelled['model']} has no effect: no second model is loaded for drafts.")
    if keys.get("num_speculative_tokens", 0) > MOST_DRAFTS:
        notices.append(
            f"{spelled['num_speculative_tokens']} has no effect beyond {MOST_DRAFTS}, the most "
            f"drafts for a request in one step."
        )
    return notices
