from __future__ import annotations

from typing import TYPE_CHECKING

from mmcore.plugin import Checkpoint, Claim, Graphs, TextConfig, hookimpl

if TYPE_CHECKING:
    from mmcore.layers import Model, Weights

MMCORE_API_VERSION = 1
_FAMILIES = {"LlamaForCausalLM": "llama", "MistralForCausalLM": "mistral"}


@hookimpl
def mmcore_families() -> list[str]:
    return list(_FAMILIES.values())


@hookimpl
def mmcore_claim(checkpoint: Checkpoint) -> Claim | None:
    named = [_FAMILIES.get(name) for name in checkpoint.architectures]
    family = named[0] if named else checkpoint.config.get("model_type")
    if family is None or family not in _FAMILIES.values():
        return None
    stated = dict(checkpoint.config, model_type=family)
    if family == "llama":
        stated.pop("sliding_window", None)  # left in some converted configs; Llama has none
    config = TextConfig.from_transformers(stated)
    return Claim(
        family=family, config=config, decoder=config, reference=f"{family.title()}ForCausalLM"
    )


@hookimpl
def mmcore_build_model(config: TextConfig, weights: Weights) -> Model:
    from mmcore.layers import Decoder, Model

    return Model(Decoder(weights.at("model"), weights.at("lm_head"), config))


@hookimpl
def mmcore_graphs() -> Graphs:
    return Graphs(decode=True)
