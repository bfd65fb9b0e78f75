"""The tiny checkpoint, and ways to vary it."""

import json
from pathlib import Path

from mmcore.testing import (
    check_golden,
    read_golden,
)

TINY = Path(__file__).parent / "data"
GOLDENS = {case["name"]: case for case in read_golden(TINY / "golden.json")}
IMAGE_ID = 512


def update(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_golden(llm):
    check_golden(llm, [GOLDENS["tiny_23x17"]])


def llama(width, mlp, layers, heads, kv_heads):
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }
