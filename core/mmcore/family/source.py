"""Locates the files of a model, of its tokenizer and of its adapters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmcore.args import EngineArgs
from mmcore.checkpoint.adapter_files import CONFIG, Adapter
from mmcore.checkpoint.contents import check_contents, is_an_adapter
from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import StartupError
from mmcore.log import logger


@dataclass(frozen=True)
class Source:
    """The files that a model is served from. The frontend sends this to its child processes."""

    checkpoint: Checkpoint
    tokenizer: Checkpoint
    adapter: Adapter | None = None  # if one was given as the model; `checkpoint` is its base
    named_adapters: Mapping[str, Adapter] = field(default_factory=dict, hash=False)

    @property
    def name(self) -> str:
        """The model, as the user gave it."""
        return (self.adapter.files if self.adapter else self.checkpoint).name

    @property
    def adapters(self) -> list[Adapter]:
        """The different ones that are known at start-up."""
        known = filter(None, [self.adapter, *self.named_adapters.values()])
        return list({adapter.key: adapter for adapter in known}.values())

    @classmethod
    def locate(cls, args: EngineArgs) -> Source:
        load_format = args.load_format
        if load_format == "auto" and "mistral" in (args.tokenizer_mode, args.config_format):
            load_format = "mistral"
        cache, token = args.download_dir, args.hf_token
        model = Checkpoint.locate(args.model, args.revision, cache, load_format, token)
        if args.revision and not model.on_hub:
            logger.info("--revision has no effect: %s is a local folder.", args.model)
        adapter = None
        if is_an_adapter(model):
            adapter, model = Adapter.open(model), _base_of(model, args)
        else:
            check_contents(model)
        if args.config_overrides:
            if load_format == "mistral" or not model.config:
                raise StartupError(
                    f"--hf-overrides changes config.json, and {args.model} is not loaded from "
                    f"one. Leave the flag out, and edit a copy of the model's files."
                )
            model = replace(model, overrides=args.config_overrides)
        name = args.tokenizer or args.model
        if name != args.model or args.tokenizer_revision not in (None, args.revision):
            tokenizer = Checkpoint.locate(name, args.tokenizer_revision, cache, token=token)
        else:
            tokenizer = adapter.files if adapter and adapter.files.has("tokenizer.json") else model
        named = {
            module.name: Adapter.open(Checkpoint.locate(module.path, None, cache, token=token))
            for module in args._named_adapters
        }
        return cls(model, tokenizer, adapter, named)

    def on_this_machine(self) -> Source:
        """An adapter is looked for only when it is loaded."""
        checkpoint, tokenizer = self.checkpoint.on_this_machine(), self.tokenizer.on_this_machine()
        return replace(self, checkpoint=checkpoint, tokenizer=tokenizer)


def _base_of(adapter: Checkpoint, args: EngineArgs) -> Checkpoint:
    config = adapter.read_json(CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    remedy = f"Give the base as the model, with --lora-modules name={adapter.name}"
    if not (name and isinstance(name, str)):
        raise StartupError(f"{adapter.name} is a LoRA adapter that names no base model. {remedy}")
    # A relative path dates from where it was trained, which is often beside the adapter.
    if not (adapter.on_hub or Path(name).is_dir()) and (adapter.folder.parent / name).is_dir():
        name = str(adapter.folder.parent / name)
    try:
        base = Checkpoint.locate(
            name, revision, args.download_dir, adapter.load_format, args.hf_token
        )
        check_contents(base)
    except StartupError as error:
        raise StartupError(
            f"{adapter.name} is a LoRA adapter of {name}, which cannot be loaded. {error} "
            f"If it is elsewhere: {remedy}"
        ) from None
    return base
