"""The processor time that a server's frontend process spends on a Pixtral photo, against peers.

The model has the published image settings and tiny widths, so the frontend does its real work while
the engine does little. Children, such as the engine and the image workers, are not counted.
"""

from __future__ import annotations

import argparse
import json
import shlex
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import httpx

from race import DESCRIBE, PHOTO_SIZE, PHOTOS, data_url, random_crop
from servers import Server
from timing import Figures, in_turns, ratio

_OURS = "mmcore"
_SERVE = f"{shlex.quote(sys.executable)} -m mmcore serve {{model}} --port {{port}}"
_FLAGS = "--load-format dummy --max-model-len 8192 --enforce-eager --served-model-name {model}"
_SAMPLES = Path(__file__).parent.parent / "plugins/pixtral/tests/data"
_FORMATS = {"hf": "transformers' (uint8 pixels)", "native": "Mistral's (float32 pixels)"}
_TOWER = {"hidden_size": 32, "head_dim": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
_PHOTO_TOKENS = 64 * 48


def write_checkpoint(form: str, folder: Path) -> None:
    shutil.copytree(_SAMPLES / form, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    file = folder / ("params.json" if form == "native" else "config.json")
    config = json.loads(file.read_text())
    if form == "native":
        config["vision_encoder"] |= _TOWER
        config |= {"n_layers": 1, "n_heads": 1, "n_kv_heads": 1}
    else:
        config["vision_config"] |= _TOWER
        one = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        config["text_config"] |= dict.fromkeys(one, 1)
    file.write_text(json.dumps(config))


def milliseconds_per_photo(server: Server, photos: int) -> float:
    """Each photo is new, so that no cache has it."""
    crops = (random_crop(PHOTOS[index % len(PHOTOS)], PHOTO_SIZE) for index in range(photos))
    urls = [data_url(crop, "jpeg", quality=90) for crop in crops]
    with server.turn(), httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client:
        before = server.frontend_seconds()
        for url in urls:
            content = [{"type": "image_url", "image_url": {"url": url}}, DESCRIBE]
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
            reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
            if (tokens := reply["usage"]["prompt_tokens"]) < _PHOTO_TOKENS:
                raise RuntimeError(f"{server.name} made only {tokens} tokens of a photo.")
        return (server.frontend_seconds() - before) * 1000 / photos


def measure(form: str, commands: dict[str, str], rounds: int, photos: int) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(form, folder := Path(scratch, "model"))
        servers = [Server(name, f"{one} {_FLAGS}", str(folder)) for name, one in commands.items()]
        try:
            for server in servers:
                server.start()
            turns = {s.name: partial(milliseconds_per_photo, s, photos) for s in servers}
            return in_turns(turns, rounds)
        finally:
            for server in servers:
                server.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="another mmcore's command that serves {model} on {port}; flags are added to its end",
    )
    parser.add_argument("--only", choices=_FORMATS, help="one format of checkpoint")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--photos", type=int, default=16, help="a round; default: %(default)s")
    options = parser.parse_args()
    commands = {_OURS: _SERVE, **dict(peer.split("=", 1) for peer in options.peer)}
    print("| Format | Server | ms a photo | mmcore's share of that (least to most) |")
    print("| --- " * 4 + "|")
    for form in [options.only] if options.only else _FORMATS:
        found = measure(form, commands, options.rounds, options.photos)
        for name, own in found.items():
            rounds = [ours / theirs for ours, theirs in zip(found[_OURS], own, strict=True)]
            share = f"{ratio(found[_OURS], own):.2f} ({min(rounds):.2f} to {max(rounds):.2f})"
            cells = _FORMATS[form], name, f"{median(own):.1f}", "" if name == _OURS else share
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
