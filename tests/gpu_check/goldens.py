"""Every checkpoint that has a stored golden, by name."""

from support.gpu_goldens import PLUGINS, STORED

_MORE = {
    "gemma3_text": "gemma3/tests/data/text/golden.json",
    "lighton_ocr": "pixtral/tests/data/lighton_ocr/golden.json",
    "ministral3_native": "pixtral/tests/data/ministral3_native/golden.json",
}
GOLDENS = {name: PLUGINS / file for name, file in (STORED | _MORE).items()}
