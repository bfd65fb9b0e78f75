"""Checkpoints of published size without weights: a plugin's tiny one, with the published config."""

import json
import shutil
import sys
from pathlib import Path

from rehearsal.under import BUILD, ROOT


def checkpoint(name: str) -> Path:
    """A folder for --load-format dummy."""
    folder = BUILD / "models" / name
    tiny = ROOT / "plugins/pixtral/tests/data/hf"
    shutil.copytree(
        tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    config = json.loads((tiny / "config.json").read_text())
    config["text_config"] |= {"hidden_size": 5120, "head_dim": 128, "intermediate_size": 14336}
    config["text_config"] |= {"num_hidden_layers": 40, "vocab_size": 131072}
    config["vision_config"] |= {"head_dim": 64, "hidden_size": 1024, "intermediate_size": 4096}
    config["vision_config"] |= {"num_hidden_layers": 24}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


if __name__ == "__main__":
    print(checkpoint(sys.argv[1]))
