"""Qwen3.5's multi-token head as vLLM defines it, in plain float32 torch with no cache."""

import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention, silu


class HeadReference:
    def __init__(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        kind = getattr(transformers, config.architectures[0])
        self.model, self.config = (
            kind.from_pretrained(folder, dtype="float32"),
            config.get_text_config(),
        )
        stored = load_file(folder / "model.safetensors").items()
        self.tensors = {n[4:].removesuffix(".weight"): t.float() for n, t in stored if "mtp." in n}

    @torch.no_grad()
    def decoder_states(self, token_ids, **images):
        """The inputs with images in place, the last norm's outputs, and positions on three axes."""
        text, seen = getattr(self.model.model, "language_model", self.model.model), {}
        ids = torch.tensor([token_ids])
        if images:
            images["mm_token_type_ids"] = (ids == self.model.config.image_token_id).int()
        hooks = [
            text.layers[0].register_forward_pre_hook(lambda _, x: seen.update(inputs=x[0][0])),
            text.rotary_emb.register_forward_pre_hook(lambda _, x: seen.update(positions=x[1])),
            text.norm.register_forward_hook(lambda *x: seen.update(states=x[2][0])),
        ]
        self.model.model.rope_deltas = None
        self.model(ids, use_cache=False, **images)
        for hook in hooks:
            hook.remove()
        return seen["inputs"], seen["states"], seen["positions"].reshape(-1, len(token_ids))

    @torch.no_grad()
    def logits(self, states, length, drafts):
        """The head's guess at what follows the first `length` tokens and then `drafts`."""
        inputs, previous, positions = states
        inputs, previous = inputs[1:length], previous[: length - 1]
        places = positions[:, : length - 1]
        for step, draft in enumerate(drafts):
            previous = torch.cat([previous, self.forward(inputs, previous, places)[-1:]])
            inputs = torch.cat([inputs, self.model.get_input_embeddings().weight[draft][None]])
            places = torch.cat([places, positions[:, length - 1 : length] + step], 1)
        return self.model.lm_head(self.forward(inputs, previous, places)[-1])

    def forward(self, embeddings, previous, positions):
        halves = (
            self.norm("pre_fc_norm_embedding", embeddings),
            self.norm("pre_fc_norm_hidden", previous),
        )
        x = torch.cat(halves, -1) @ self.tensors["fc"].T
        x = x + self.attention(self.norm("layers.0.input_layernorm", x), positions)
        x = x + self.feed_forward(self.norm("layers.0.post_attention_layernorm", x))
        return self.norm("norm", x)

    def norm(self, name, x):
        scale = (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).rsqrt()
        return x * scale * (1 + self.tensors[name])

    def linear(self, name, x):
        return x @ self.tensors[f"layers.0.{name}"].T

    def attention(self, x, positions):
        size = self.config.head_dim
        q, gate = self.linear("self_attn.q_proj", x).view(len(x), -1, 2 * size).chunk(2, -1)
        k, v = (self.linear(f"self_attn.{n}_proj", x).view(len(x), -1, size) for n in "kv")
        q = self.rotate(self.norm("layers.0.self_attn.q_norm", q), positions)
        k = self.rotate(self.norm("layers.0.self_attn.k_norm", k), positions)
        heads = (one.transpose(0, 1) for one in (q, k, v))
        mixed = scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(
            0, 1
        )
        return self.linear("self_attn.o_proj", (mixed * gate.sigmoid()).flatten(1))

    def rotate(self, x, positions):
        """The pairs take the three axes in turn, for as long as each axis's section lasts."""
        rope = self.config.rope_parameters
        pairs, sections = (
            int(x.shape[-1] * rope["partial_rotary_factor"]) // 2,
            rope["mrope_section"],
        )
        axes = [n % 3 if n < 3 * sections[n % 3] else 0 for n in range(pairs)]
        angles = positions.expand(3, -1)[axes].T * rope["rope_theta"] ** -(
            torch.arange(pairs) / pairs
        )
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    def feed_forward(self, x):
        def mlp(name):
            gated = silu(self.linear(f"{name}.gate_proj", x)) * self.linear(f"{name}.up_proj", x)
            return self.linear(f"{name}.down_proj", gated)

        if "layers.0.mlp.gate" not in self.tensors:
            return mlp("mlp")
        gate_up, down = (
            self.tensors[f"layers.0.mlp.experts.{n}_proj"] for n in ("gate_up", "down")
        )
        shares, chosen = (
            self.linear("mlp.gate", x).softmax(-1).topk(self.config.num_experts_per_tok)
        )
        gate, up = torch.einsum("rkoi,ri->rko", gate_up[chosen], x).chunk(2, -1)
        each = torch.einsum("rkoi,rki->rko", down[chosen], silu(gate) * up)
        routed = (each * (shares / shares.sum(-1, keepdim=True))[..., None]).sum(1)
        return routed + self.linear("mlp.shared_expert_gate", x).sigmoid() * mlp(
            "mlp.shared_expert"
        )
