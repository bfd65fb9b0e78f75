"""Locates the files of a model and of its tokenizer."""

from __future__ import annotations

from dataclasses import dataclass

from mmcore.args import EngineArgs
from mmcore.checkpoint.files import Checkpoint


@dataclass(frozen=True)
class Source:
    """The files that a model is served from. The frontend sends this to its child processes."""

    checkpoint: Checkpoint
    tokenizer: Checkpoint

    @classmethod
    def locate(cls, args: EngineArgs) -> Source:
        load_format = args.load_format
        if load_format == "auto" and "mistral" in (args.tokenizer_mode, args.config_format):
            load_format = "mistral"
        model = Checkpoint.locate(args.model, args.revision, args.download_dir, load_format)
        if args.tokenizer in (None, args.model):
            return cls(model, model)
        return cls(model, Checkpoint.locate(str(args.tokenizer), None, args.download_dir))

    def on_this_machine(self) -> Source:
        return Source(self.checkpoint.on_this_machine(), self.tokenizer.on_this_machine())
