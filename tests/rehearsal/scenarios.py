"""What is rehearsed. Every family, card and feature is met at least once, in few starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Scenario:
    model: str  # in published.py
    card: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # of `LLM`
    stored_as: str | None = None  # a quantised format, for Pixtral
    backend: str = "cuda"
    eager: tuple[str, ...] = ()  # the stages that have no graphs
    drafts: str | None = None  # a source that must draft at every step that it can
    adapters: bool = False
    video: bool = False
    grammar: bool = False  # needs a tokenizer whose token 0 is "!"
    budgets: bool = False  # check the launches and uploads of steady loads

    @property
    def name(self) -> str:
        features = [self.stored_as, self.settings.get("quantization")]
        features += [self.drafts and f"drafts-{self.drafts}"]
        features += [one for one in ("adapters", "video", "grammar", "budgets") if vars(self)[one]]
        return "/".join([self.model, self.card, *filter(None, features)])


_ANY_SIZE = ("encoder",)  # a family whose images have no fixed size has no graphs for them
_ALL = ("encoder", "decode", "mixed")  # the torch back end, which Turing gets, has no graphs

SCENARIOS = {
    scenario.name: scenario
    for scenario in [
        Scenario("pixtral-12b", "h100", eager=_ANY_SIZE, budgets=True),
        Scenario("pixtral-12b", "h100", eager=_ANY_SIZE, stored_as="fp8"),
        Scenario("pixtral-12b", "24gb", eager=_ANY_SIZE, stored_as="awq", adapters=True),
        Scenario("llama-3.2-90b-vision", "4xh100", {"tensor_parallel_size": 4}),
        Scenario("llava-next-7b", "24gb", adapters=True),
        Scenario("phi-3.5-vision", "11gb", backend="torch", eager=_ALL),
        Scenario("smolvlm2-2.2b", "h100"),
        Scenario("qwen2.5-vl-7b", "t4", {"quantization": "int8"}, backend="torch", eager=_ALL),
        Scenario("qwen3-vl-30b-a3b", "h100", eager=_ANY_SIZE, video=True),
        Scenario("qwen3.5-9b", "h100", eager=_ANY_SIZE, drafts="mtp", grammar=True),
        Scenario("gemma-3-4b", "24gb", {"quantization": "int4"}, drafts="ngram"),
        Scenario("gemma-4-e4b", "h100", {"quantization": "int8"}, eager=_ANY_SIZE),
        Scenario("llama-3.2-3b", "h100", eager=_ANY_SIZE, drafts="self"),
        Scenario("llava-1.5-7b", "h100", eager=_ANY_SIZE),
    ]
}
