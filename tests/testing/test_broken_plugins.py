"""For each check, plugins with one deliberate fault fail it, and the failure says where."""

import re

import pytest

from mmcore.testing.verdicts import CHECKS
from support.scaffolded import checked_here, installed_heron


def before(file, line, code):
    """Puts `code` ahead of a line that starts with `line`, at its depth."""
    indent = line[: len(line) - len(line.lstrip())]
    return file, line, "".join(f"{indent}{own}\n" for own in code.split("\n")) + line


def in_plan(code):
    return [before("images.py", "    return ImagePlan(", code)]


def in_cut(code):
    return [before("images.py", "    return [piece for strip", code)]


def in_encoder(code):
    return [before("model.py", "        patches = yield from", code)]


def in_merge(code):
    return [before("model.py", "    return torch.cat(list(tiles))", code)]


def in_layer(code):
    layer = (
        "from mmcore.layers import DecoderLayer\n"
        "class Faulty(DecoderLayer):\n"
        "    def __init__(self, weights, config, index):\n"
        "        super().__init__(weights, config, index)\n"
        "        self.own_heads, self.calls = len(weights.ranks.share(config.heads)), 0\n"
        "    def __call__(self, hidden, batch, angles):\n"
        f"        {code}\n"
        "        super().__call__(hidden, batch, angles)"
    )
    built = 'text.at("lm_head"), config.text'
    return [before("model.py", "def build(", layer), ("model.py", built, f"{built}, Faulty")]


def with_projector(code):
    return [("model.py", 'MLP.load(weights.at("projector"), widths, "gelu")', code)]


UNBIASED = 'MLP.load(weights.at("projector"), widths, "gelu", bias=False)'
OWN_WEIGHTS = (
    "import dataclasses\n"
    "[weights.skip(name) for name in ('language_model', 'tower', 'projector')]\n"
    "weights = dataclasses.replace(weights, _source=weights._source.source)"
)
HIDDEN_LAYOUT = (
    "from dataclasses import dataclass, field\n"
    "@dataclass\n"
    "class Layout:\n"
    "    wide: bool = field(repr=False)"
)

# The check, the edits, and what its failure must say.
FAULTS = {
    "a claim that raises": (
        "claim",
        [("config.py", 'config["image_token_id"]', 'config["image_token"]')],
        ["mmcore_claim", "KeyError: 'image_token'"],
    ),
    "a miscount at extreme aspect ratios": (
        "rows",
        in_plan("tokens += width > 150 * height"),
        ["mmcore_plan_image or mmcore_merge", "a 151x1 image"],
    ),
    "a miscount that also stops start-up": (
        "rows",
        in_plan("tokens += 1"),
        ["mmcore_merge", r"shape \(16, 64\), not \(17, 64\)", "a 1x1 image"],
    ),
    "a miscount at one size": (
        "rows",
        in_plan("patches += (width, height) == (65, 32)\ntokens = columns * rows * patches"),
        ["planned with 17 rows", "encoded as 16", "a 65x32 image"],
    ),
    "a miscount under max_image_tokens": (
        "rows",
        in_plan("tokens += options.scale < 0.2"),
        ["a 1x1 image with ImageOptions.scale"],
    ),
    "a tile too few at a boundary": (
        "rows",
        in_cut("if image.height == 64: pixels, rows = pixels[:tile], 1"),
        ["mmcore_cut_image", "1 of 2 pieces", "a 1x64 image"],
    ),
    "a plan that exits": (
        "rows",
        in_plan("if 5000 < height: raise SystemExit(3)"),
        ["mmcore_plan_image", "SystemExit: 3", "images.py:", "a 1x5001 image"],
    ),
    "a dummy without the most rows": (
        "profile",
        [("images.py", "(edge, edge)", "(edge, 64)")],
        ["mmcore_dummy_images", "144 encoded rows", "over 96", "a 65x65 image"],
    ),
    "a dummy without the costliest piece": (
        "profile",
        [("images.py", "cost=patches", "cost=patches + (height > 9 * width)")],
        ["mmcore_dummy_images", "17 patches", "a 1x10 image"],
    ),
    "pieces that omit what the encoder reads": (
        "cut",
        [
            *in_cut("type(config).last_grid = plan.grid"),
            *in_encoder("pixels = pixels + sum(self._config.last_grid)"),
        ],
        ["mmcore_cut_image", "shape and bytes must hold", "a 40x30 image, then a"],
    ),
    "a cut that reuses its buffer": (
        "cut",
        in_cut(
            "kept = globals().setdefault('kept', {}).setdefault(plan.grid, pixels.copy())\n"
            "kept[:] = pixels\npixels = kept"
        ),
        ["mmcore_cut_image", "a later call changed the pieces"],
    ),
    "an encoder that mixes its batch": (
        "encoder",
        in_encoder("pixels = pixels + (pixels.mean(0) - pixels) / 100"),
        ["its encoder", "alone", "input: piece 0 of a 40x30 image with piece 0 of a 40x30 image$"],
    ),
    "a merge that changes its pieces": (
        "merge",
        in_merge("if len(tiles) > 2: tiles[-1].add_(1e-3)"),
        ["mmcore_merge", "changed the pieces", "a 65x1 image"],
    ),
    "a merge that reads the last plan": (
        "merge",
        [
            *in_plan("import torch\ntorch.last_tokens = tokens"),
            *in_merge("tiles = [tile + torch.last_tokens for tile in tiles]"),
        ],
        ["mmcore_merge", "depend on more than its arguments", "a 1x1 image, then"],
    ),
    "a layout whose repr omits what the merge reads": (
        "merge",
        [
            before("images.py", "def plan(", HIDDEN_LAYOUT),
            (
                "images.py",
                "grid=(columns, rows)",
                "grid=(columns, rows), layout=Layout(width > height)",
            ),
            ("hooks.py", "mmcore_merge(pieces", "mmcore_merge(plan, pieces"),
            ("hooks.py", "return merge(pieces)", "return merge(pieces) + plan.layout.wide"),
        ],
        ["mmcore_plan_image", "one repr", "a 1x1 image and a 2x1 image"],
    ),
    "a layer that counts its calls": (
        "alone",
        in_layer("self.calls += 1; hidden.add_(self.calls / 1000)"),
        ["its decoder", "a message of 1 word.*asked a second time"],
    ),
    "a layer that mixes requests": (
        "batched",
        in_layer("hidden.add_(hidden[0].clone() / 20 * (batch.positions == 0).sum().gt(1))"),
        ["its decoder", r"input: a message of 1 word\(s\) beside a message of \d+ word\(s\), in"],
    ),
    "a layer that looks ahead in its chunk": (
        "chunked",
        in_layer("hidden[:-1] += hidden[1:].clone() / 100"),
        ["its decoder", "logprobs", "a message of 1 word.*in chunks of 1 token"],
    ),
    "a layer that counts positions from its chunk's start": (
        "cached",
        in_layer("hidden.add_((batch.positions - batch.positions[0])[:, None] / 100)"),
        ["its decoder", "asked twice"],
    ),
    "a merge that spoils the piece cache": (
        "cached",
        in_merge("merged = torch.cat(list(tiles)); tiles[0].mul_(0.9); return merged"),
        ["mmcore_merge", "a 40x30 image.*asked twice, with the piece cache"],
    ),
    "a host read in the decode step": (
        "graphs",
        in_layer("int(batch.positions.max())"),
        ["the decode step", r"model.py:\d+ reads", "for 1 request"],
    ),
    "a value baked into the decode step, which shows only at late positions": (
        "graphs",
        in_layer("hidden.add_(float(batch.positions.numpy().max() > 100))"),
        ["the decode step"],
    ),
    "a host read in the encoder": (
        "graphs",
        in_encoder("pixels = pixels + 0 * float(pixels.max())"),
        ["mmcore_graphs .the encoder", r"model.py:\d+ reads", r"1 piece\(s\) of shape \(32, 32, 3"],
    ),
    "a layer that takes each decode row for another request": (
        "drafted",
        in_layer(
            "seen = batch.seen; twins = seen.sequences[1:] == seen.sequences[:-1]; "
            "hidden[1:] += twins[:, None] * hidden[:-1] / 20 * (seen.longest_run == 1)"
        ),
        ["its decoder", "a message of 1 word.*with drafts"],
    ),
    "a weight that is never read": (
        "weights",
        with_projector(UNBIASED),
        ["mmcore_build_model", "projector.fc1.bias"],
    ),
    "a model that takes no tensor from the weights": (
        "weights",
        [before("model.py", '    text = weights.at("language_model")', OWN_WEIGHTS)],
        ["mmcore_build_model", r"reads none of the \d+ stored tensors"],
    ),
    "a skipped bias": (
        "weights",
        with_projector(f'{UNBIASED}; [weights.skip(f"projector.fc{{n}}.bias") for n in "12"]'),
        ["mmcore_build_model", "skips projector.fc1.bias, though it reads projector.fc1.weight"],
    ),
    "a layer that is built and never called": (
        "weights",
        [("model.py", "self._projector(patches.flatten(0, 1))", "patches.flatten(0, 1)")],
        ["mmcore_build_model", "reads projector.fc1.bias.* no request computes with it"],
    ),
    "a slightly wrong normalisation": (
        "reference",
        [("model.py", "self._config.mean", "[0.5, 0.45, 0.45]")],
        ["mmcore_cut_image", "its encoder", "logprobs", "the case 'small' of golden.json"],
    ),
    "a layer that is wrong only on an image's tokens": (
        "reference",
        in_layer("hidden.add_((batch.token_ids == 2)[:, None] * hidden.roll(1, 1) / 4)"),
        [r"^mmcore_build_model \(its decoder\): ", "its image_features are right"],
    ),
    "a token too many": (
        "reference",
        [
            (
                "images.py",
                "[config.image_token_id] * tokens",
                "[config.image_token_id] * tokens + [9]",
            )
        ],
        ["mmcore_plan_image", "the prompt has", "the case 'small'"],
    ),
    "a layer that is wrong only when sharded": (
        "sharded",
        in_layer("hidden.add_((4 - self.own_heads) / 100)"),
        ["its decoder", "a message of 1 word.*--tensor-parallel-size 2"],
    ),
}


def case(fault):
    starts_processes = FAULTS[fault][0] == "sharded"
    return pytest.param(fault, marks=[pytest.mark.slow] if starts_processes else [])


@pytest.mark.parametrize("fault", [case(fault) for fault in FAULTS])
def test_a_fault_fails_its_check(fault, tiny_heron, tmp_path):
    check, edits, patterns = FAULTS[fault]

    with installed_heron(tmp_path, edits):
        verdict = checked_here(tiny_heron, check)[check]

    assert verdict.status == "failed", verdict.text
    for pattern in patterns:
        assert re.search(pattern, verdict.text), verdict.text


def test_every_check_has_a_fault():
    assert {check for check, _, _ in FAULTS.values()} == set(CHECKS)
