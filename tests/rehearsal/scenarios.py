"""What is rehearsed: every family on each kind of card, and each feature at least once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rehearsal.cards import CARDS

# Their images are cut to a fixed size, so their encoders have graphs.
_TILED = ("llama-3.2-11b", "llama-3.2-90b", "llava-next", "phi-3", "smolvlm", "gemma-3")


@dataclass(frozen=True)
class Scenario:
    model: str  # in published.py
    card: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # of `LLM`
    stored_as: str | None = None  # a quantised format, for Pixtral
    drafts: str | None = None  # a source that must draft at every step that it can
    adapters: bool = False
    video: bool = False
    grammar: bool = False  # needs a tokenizer whose token 0 is "!"
    budgets: bool = False  # check the launches and uploads of steady loads

    @property
    def name(self) -> str:
        features = [self.stored_as, self.settings.get("quantization")]
        features += ["data_parallel_size" in self.settings and "replicas"]
        features += [self.drafts and f"drafts-{self.drafts}"]
        features += [one for one in ("adapters", "video", "grammar", "budgets") if vars(self)[one]]
        return "/".join([self.model, self.card, *filter(None, features)])

    @property
    def backend(self) -> str:
        return "cuda" if CARDS[self.card].sm >= 80 else "torch"

    @property
    def eager(self) -> tuple[str, ...]:
        """The stages that have no graphs."""
        if self.backend == "torch":
            return "encoder", "decode", "mixed"
        return () if self.model.startswith(_TILED) else ("encoder",)


_INT8, _INT4 = {"quantization": "int8"}, {"quantization": "int4"}
_FOUR_RANKS = {"tensor_parallel_size": 4}

_WITH_FEATURES = [
    Scenario("pixtral-12b", "h100", budgets=True),
    Scenario("pixtral-12b", "h100", stored_as="fp8"),
    Scenario("pixtral-12b", "24gb", stored_as="awq", adapters=True),
    Scenario("llama-3.2-90b-vision", "4xh100", _FOUR_RANKS),
    Scenario("llama-3.2-3b", "4xh100", {"tensor_parallel_size": 2, "data_parallel_size": 2}),
    Scenario("llava-next-7b", "24gb", adapters=True),
    Scenario("phi-3.5-vision", "11gb"),
    Scenario("qwen3-vl-30b-a3b", "h100", video=True),
    Scenario("qwen3-vl-30b-a3b", "24gb", _INT4),
    Scenario("qwen3.5-9b", "h100", drafts="mtp", grammar=True),
    Scenario("gemma-3-4b", "24gb", _INT4, drafts="ngram"),
    Scenario("gemma-4-e4b", "h100", _INT8),
    Scenario("llama-3.2-3b", "h100", drafts="self"),
]
# One model of each family, with what it needs to fit a smaller card.
_FAMILIES: dict[str, dict[str, Mapping[str, Any]]] = {
    "pixtral-12b": {"24gb": _INT8, "t4": _INT4},
    "llama-3.2-11b-vision": {"24gb": _INT8, "t4": _INT4},
    "llava-next-7b": {"t4": _INT8},
    "phi-3.5-vision": {},
    "smolvlm2-2.2b": {},
    "qwen2.5-vl-7b": {"t4": _INT8},
    "qwen3-vl-8b": {"t4": _INT8},
    "qwen3.5-9b": {"t4": _INT8},
    "gemma-3-4b": {},
    "gemma-4-e4b": {"t4": _INT8},
    "llama-3.2-3b": {},
    "llava-1.5-7b": {"t4": _INT8},
}
_COVERED = {(one.model, one.card) for one in _WITH_FEATURES if "replicas" not in one.name}
_PLAIN = [
    Scenario(model, card, _FOUR_RANKS if card == "4xh100" else to_fit.get(card, {}))
    for card in ("h100", "24gb", "t4", "4xh100")
    for model, to_fit in _FAMILIES.items()
    if (model, card) not in _COVERED
]

SCENARIOS = {scenario.name: scenario for scenario in _WITH_FEATURES + _PLAIN}
