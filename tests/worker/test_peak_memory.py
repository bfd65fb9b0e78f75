"""An engine's peak memory at a published size, on Phi-3.5-vision with generated weights."""

import math
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from phi3v_checkpoints import (
    FULL_SIZE,
    PHI_3_5,
    PLACEHOLDER,
    published_shapes,
    variant,
    write_shards,
)
from support.chats import picture, user
from support.serving import serving


def serve_at_published_width(text_layers, tower_layers):
    """Returns the engine's peak memory once it is ready, and the weights' size, in bytes."""
    shapes = published_shapes(text_layers, tower_layers)
    generator = torch.Generator().manual_seed(0)
    noise = (0.02 * torch.randn(1_000_003, generator=generator)).bfloat16()  # a prime: rows differ

    def generated(name):
        if "norm" in name and name.endswith("weight"):
            return torch.ones(shapes[name], dtype=torch.bfloat16)
        size = math.prod(shapes[name])
        return noise.repeat(size // len(noise) + 1)[:size].view(shapes[name])

    tower = FULL_SIZE["img_processor"] | {"num_hidden_layers": tower_layers}
    config = PHI_3_5 | {"num_hidden_layers": text_layers, "img_processor": tower}
    with tempfile.TemporaryDirectory() as folder:
        write_shards(variant(Path(folder), 4, **config), shapes, generated, 11)
        with serving(folder) as server:
            threads = Path(f"/proc/{server.process.pid}/task").glob("*/children")
            [engine] = [
                Path("/proc", child)
                for thread in threads
                for child in thread.read_text().split()
                if b"engine_main" in Path("/proc", child, "cmdline").read_bytes()
            ]
            peak = 1024 * int(re.search(r"VmHWM:\s+(\d+) kB", (engine / "status").read_text())[1])
            response = server.chat([user(picture(size=(629, 422)), "What is this?")], logprobs=True)

    assert response.is_success, response.text
    [choice] = response.json()["choices"]
    assert response.json()["prompt_token_ids"].count(PLACEHOLDER) == 757
    assert np.isfinite([entry["logprob"] for entry in choice["logprobs"]["content"]]).sum() == 8
    return peak, 2 * sum(map(math.prod, shapes.values()))


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's VmHWM")
def test_full_size_starts_with_no_flags_within_a_fifth_more_than_its_weights():
    peak, weights = serve_at_published_width(text_layers=32, tower_layers=24)

    print(f"peak {peak / 2**30:.2f} GiB for {weights / 2**30:.2f} GiB of weights")
    assert peak < 1.2 * weights
