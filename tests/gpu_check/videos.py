"""transformers' answers about a generated video, for each kind of family that takes one.

They are stored, since older releases such as 5.17 write other prompts and positions for a video.
python -m gpu_check.videos writes videos.json with the installed release.
"""

from __future__ import annotations

import json
from pathlib import Path

import transformers

from gpu_check import models
from gpu_check.goldens import GOLDENS
from gpu_check.rounding import Case, Rounding
from mmcore.testing import message, random_video

FAMILIES = ["qwen3_vl", "qwen2_5_vl", "qwen3_5", "gemma4_small"]
STORED = Path(__file__).with_suffix(".json")


def _chats() -> dict[str, list]:
    video = random_video(1, num_frames=8)
    return {"video": [message("user", video, "what happens?")], "text": models.CHATS["text"]}


def stored(family: str) -> tuple[list[Case], Rounding]:
    own, chats = json.loads(STORED.read_text())[family], _chats()
    cases = [case | {"messages": chats[case["name"]]} for case in own["cases"]]
    return cases, Rounding(*own["rounding"])


def measure(family: str) -> dict[str, object]:
    model = models.Model(GOLDENS[family].parent, _chats())
    kept = "name", "output_token_ids", "output_logprobs"
    cases = [{key: case[key] for key in kept} for case in model.cases]
    rounding = model.rounding_in("bfloat16")
    return {"transformers": transformers.__version__, "rounding": rounding, "cases": cases}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    lines = [f' "{name}": {json.dumps(measure(name))}' for name in FAMILIES]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
