"""A fixture for each kind of tokenizer that checkpoints have."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mmcore.plugin import Checkpoint
from mmcore.tokenizing.hub import HubTokenizer
from support.checkpoints import PARTS_TEMPLATE, byte_level_tokenizer


def sentence_piece_tokenizer():
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581abcdeh", "\u2581a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(["<image>"])  # some checkpoints do not mark it special
    return tokenizer


@pytest.fixture(scope="session", params=["byte level", "sentence piece"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    byte_level = request.param == "byte level"
    backend = byte_level_tokenizer().backend_tokenizer if byte_level else sentence_piece_tokenizer()
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": PARTS_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return HubTokenizer(Checkpoint.locate(str(folder)), "<image>")
