"""The shape of a Llama-style text decoder, read from a config in transformers' format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmcore.errors import StartupError

# A config that leaves a key out means the default of its transformers class.
_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
}
_DEFAULTS_BY_TYPE: dict[Any, dict[str, Any]] = {
    "mistral": {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
}


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_length: int
    norm_epsilon: float = 1e-5
    activation: str = "silu"
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] = field(default_factory=dict)  # as in transformers
    sliding_window: int | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False
    fused_projections: bool = False  # stored as qkv_proj and gate_up_proj
    interleaved_rope: bool = False  # the stored queries and keys pair neighbouring channels
    extra_embeddings: int = 0  # input ids past the last logit
    head_norms: bool = False  # q_norm and k_norm: RMS norms of each head, before it is rotated
    # For positions on several axes: the axis, from 0, that turns each of a head's channel pairs.
    # Text has the same position on all of them; an image's are in `ImagePlan.rope_offsets`.
    rope_axes: Sequence[int] = ()
    # The layers, from 0, after which more of an image's features are added to its tokens. Its
    # merged rows hold the embedding and then each of these layers' features, side by side.
    inner_feature_layers: Sequence[int] = ()

    @property
    def feature_width(self) -> int:
        """The width of an image's merged rows."""
        return self.width * (1 + len(self.inner_feature_layers))

    @property
    def regime_lengths(self) -> list[int]:
        """Lengths past which all keys are computed another way, as long-rope does.

        A request that grows past one is recomputed, and cached prefixes are not shared across it.
        """
        switches = "long_factor" in self.rope_scaling
        return [self.rope_scaling["original_max_position_embeddings"]] if switches else []

    def check_shardable(self, ranks: int) -> None:
        """Query heads are divided. KV heads are divided too, or replicated if there are fewer."""
        heads, kv = self.heads, self.kv_heads
        sizes = [n for n in range(1, heads + 1) if heads % n == 0 and 0 in (kv % n, n % kv)]
        if ranks not in sizes:
            raise StartupError(
                f"This model's {heads} heads and {kv} KV heads cannot be spread over {ranks} "
                f"ranks. Choose --tensor-parallel-size from {', '.join(map(str, sizes))}."
            )

    @classmethod
    def from_transformers(cls, config: Mapping[str, Any]) -> TextConfig:
        c = {**_DEFAULTS, **_DEFAULTS_BY_TYPE.get(config.get("model_type"), {}), **config}
        rope = dict(c.get("rope_parameters") or c.get("rope_scaling") or {})
        if "long_factor" in rope:
            stated = c["max_position_embeddings"]
            original = c.get("original_max_position_embeddings") or stated
            original = rope.setdefault("original_max_position_embeddings", original)
            rope["factor"] = rope.get("factor") or stated / original
        heads = c["num_attention_heads"]
        kv_heads = c.get("num_key_value_heads") or heads
        if heads % kv_heads:
            raise StartupError(
                f"The config's {heads} heads do not divide among {kv_heads} KV heads."
            )
        return cls(
            vocab_size=c["vocab_size"],
            width=c["hidden_size"],
            mlp_width=c["intermediate_size"],
            layers=c["num_hidden_layers"],
            heads=heads,
            kv_heads=kv_heads,
            head_dim=c.get("head_dim") or c["hidden_size"] // heads,
            max_length=_max_length(c["max_position_embeddings"], rope),
            norm_epsilon=c["rms_norm_eps"],
            activation=c["hidden_act"],
            rope_theta=float(rope.pop("rope_theta", c["rope_theta"])),
            rope_scaling=rope,
            sliding_window=c.get("sliding_window"),
            attention_bias=bool(c.get("attention_bias")),
            mlp_bias=bool(c.get("mlp_bias")),
            tied_embeddings=bool(c.get("tie_word_embeddings")),
        )


def _max_length(stated: int, rope: dict[str, Any]) -> int:
    """Linear and YaRN scaling stretch the length that the config states."""
    kind = rope.get("rope_type") or rope.get("type")
    if kind == "yarn":
        original = rope.setdefault("original_max_position_embeddings", stated)
        return max(stated, int(original * rope["factor"]))
    return int(stated * rope["factor"]) if kind == "linear" else stated
