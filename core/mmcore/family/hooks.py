"""Binds the plugin that claims a checkpoint to that checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmcore.args import EngineArgs
from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import InvalidRequest, StartupError
from mmcore.family import discovery
from mmcore.family.image_budget import MAX_IMAGE_TOKENS, largest_within, tokens_of
from mmcore.family.plan_checks import fault_in
from mmcore.log import logger
from mmcore.plugin import Graphs, ImageOptions, ImagePlan, Pixels
from mmcore.plugin.tools import ToolFormat
from mmcore.tokenizing.base import Tokenizer
from mmcore.tokenizing.hub import HubTokenizer

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from mmcore.layers import Model, Weights

SMALL_IMAGE = (32, 32)


@dataclass(frozen=True)
class Source:
    """The files that a model is served from; what one process tells another."""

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


class Family:
    """A claimed checkpoint. Calls the plugin's hooks and checks what they return."""

    def __init__(self, args: EngineArgs, source: Source, *, quiet: bool = False) -> None:
        self.source = source
        self.checkpoint = source.checkpoint
        self._hooks, self.claim = discovery.find_claim(source.checkpoint, args.plugin, quiet=quiet)
        self.claim.decoder.check_shardable(args.tensor_parallel_size)
        self.takes_images = self.claim.image_marker is not None and args.image_limit > 0
        self._settings = dict(args.mm_processor_kwargs or {})
        if args.max_image_tokens:
            self._settings[MAX_IMAGE_TOKENS] = args.max_image_tokens
        self.chat_template = _template_source(args.chat_template)
        try:
            self.image_options()
        except InvalidRequest as error:
            raise StartupError(str(error)) from None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        files = self.source.tokenizer
        own = self._at_start_up("mmcore_load_tokenizer", checkpoint=files)
        if own is not None and not hasattr(own, "encode_chat"):
            raise self._unusable("mmcore_load_tokenizer", own)
        return own or HubTokenizer(files, self.claim.image_marker)

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        own = self._at_start_up("mmcore_tool_format", tokenizer=self.tokenizer)
        if own is not None and not isinstance(own, ToolFormat):
            raise self._unusable("mmcore_tool_format", own)
        return own

    @property
    def reference(self) -> str | Path | None:
        """What the outputs must match: a transformers class by name, or a golden file."""
        declared = self.claim.reference
        if declared is None or not declared.endswith(".json"):
            return declared
        golden = self.checkpoint.folder / declared
        return golden if golden.is_file() or Path(declared).is_absolute() else None

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.checkpoint.read_json("generation_config.json")

    @cached_property
    def stop_token_ids(self) -> frozenset[int]:
        config = self.checkpoint.config
        sources = (self.generation_config, config, config.get("text_config") or {})
        stated: Any = next(
            (s["eos_token_id"] for s in sources if s.get("eos_token_id") is not None), []
        )
        named = [self.tokenizer.eos_token_id, *map(self.tokenizer.token_id, self.claim.stop_tokens)]
        ids = [*(stated if isinstance(stated, list) else [stated]), *named]
        return frozenset(token for token in ids if token is not None)

    def image_options(
        self, low_detail: bool = False, settings: Mapping[str, Any] | None = None
    ) -> ImageOptions:
        merged = {**self._settings, **(settings or {})}
        limit = merged.pop(MAX_IMAGE_TOKENS, None)
        limit = self._settings.get(MAX_IMAGE_TOKENS) if limit is None else limit
        if limit is not None and (type(limit) is not int or limit < 1):
            raise InvalidRequest(
                f"{MAX_IMAGE_TOKENS} must be a positive whole number, not {limit!r:.60}.",
                MAX_IMAGE_TOKENS,
            )
        if unknown := [key for key in merged if key not in self.claim.image_settings]:
            known = ", ".join(self.claim.image_settings) or "none"
            raise InvalidRequest(
                f"mm_processor_kwargs has {unknown[0]!r:.60}, which {self.claim.family} does not "
                f"know. Its settings are: {known}.",
                "mm_processor_kwargs",
            )
        if limit:
            merged[MAX_IMAGE_TOKENS] = limit
        return ImageOptions(low_detail=low_detail, settings=merged)

    @property
    def dummy_options(self) -> ImageOptions:
        """What memory is profiled with. A request may ask for more than --max-image-tokens."""
        return _without_limit(self.image_options())

    def build_model(self, weights: Weights) -> Model:
        model: Model = self._at_start_up("mmcore_build_model", weights=weights)
        if not hasattr(model, "decoder"):
            raise self._unusable("mmcore_build_model", model)
        weights.check_all_used()
        return model

    def plan_image(self, width: int, height: int, options: ImageOptions) -> ImagePlan:
        plan, limit = self._plan_within_limit(width, height, options)
        if limit and tokens_of(plan) > limit:
            raise InvalidRequest(
                f"{MAX_IMAGE_TOKENS} is {limit}, but this model needs at least {tokens_of(plan)} "
                f"tokens for an image of {width} x {height}. Raise it to that or more.",
                MAX_IMAGE_TOKENS,
            )
        if fault := fault_in(plan, self.claim.decoder):
            raise self._broken("mmcore_plan_image", fault)
        return plan

    def _plan_within_limit(
        self, width: int, height: int, options: ImageOptions
    ) -> tuple[ImagePlan, int | None]:
        limit, own = options.settings.get(MAX_IMAGE_TOKENS), _without_limit(options)
        plan_with = partial(self._plan, width, height)
        return largest_within(limit, plan_with, own) if limit else plan_with(own), limit

    def _plan(self, width: int, height: int, options: ImageOptions) -> ImagePlan:
        plan = self._hooks.mmcore_plan_image(
            config=self.claim.config,
            tokenizer=self.tokenizer,
            width=width,
            height=height,
            options=options,
        )
        if not isinstance(plan, ImagePlan):
            raise self._broken("mmcore_plan_image", f"{plan!r:.60}, not an ImagePlan")
        return plan

    def cut_image(self, image: Image, plan: ImagePlan) -> Sequence[Pixels]:
        pieces = list(
            self._hooks.mmcore_cut_image(config=self.claim.config, image=image, plan=plan)
        )
        if len(pieces) != len(plan.pieces):
            raise self._broken("mmcore_cut_image", f"{len(pieces)} of {len(plan.pieces)} pieces")
        return pieces

    def dummy_images(self) -> Sequence[Image]:
        images = list(self._at_start_up("mmcore_dummy_images", options=self.dummy_options) or ())
        if not images or not all(hasattr(image, "convert") for image in images):
            raise self._unusable("mmcore_dummy_images", images)
        return images

    def check_image_token_limit(self) -> None:
        """Refuses a --max-image-tokens under which even a small image would be refused."""
        if MAX_IMAGE_TOKENS not in self.image_options().settings:
            return
        with suppress(InvalidRequest):  # the plugin's own refusal says nothing about the limit
            plan, limit = self._plan_within_limit(*SMALL_IMAGE, self.image_options())
            if limit and tokens_of(plan) > limit:
                raise StartupError(
                    f"--max-image-tokens is {limit}, but this model needs at least "
                    f"{tokens_of(plan)} tokens for an image. Raise it, or leave it out."
                )

    def merge(self, model: Model, plan: ImagePlan, pieces: Sequence[Tensor]) -> Tensor:
        rows: Tensor | None = self._hooks.mmcore_merge(
            config=self.claim.config, model=model, plan=plan, pieces=pieces
        )
        if rows is None:
            rows = _end_to_end(pieces)
        width = self.claim.decoder.feature_width
        planned = (plan.cross_rows or len(plan.feature_positions), width)
        if rows.shape != planned:
            raise self._broken("mmcore_merge", f"shape {tuple(rows.shape)}, not {planned}")
        return rows

    def graphs(self) -> Graphs:
        graphs = self._at_start_up("mmcore_graphs") or Graphs()
        if not isinstance(graphs, Graphs):
            raise self._unusable("mmcore_graphs", graphs)
        return graphs

    def _at_start_up(self, hook: str, **arguments: Any) -> Any:
        try:
            return getattr(self._hooks, hook)(config=self.claim.config, **arguments)
        except StartupError:
            raise
        except (Exception, SystemExit) as error:
            what = f"The {self.claim.family} plugin's {hook} failed"
            logger.error("%s.", what, exc_info=error)  # a traceback does not cross processes
            raise StartupError(f"{what}: {type(error).__name__}: {error}") from error

    def _unusable(self, hook: str, value: Any) -> StartupError:
        return StartupError(str(self._broken(hook, f"{value!r:.60}, which cannot be used")))

    def _broken(self, hook: str, what: str) -> RuntimeError:
        return RuntimeError(f"The {self.claim.family} plugin's {hook} returned {what}.")


def _without_limit(options: ImageOptions) -> ImageOptions:
    own = {key: value for key, value in options.settings.items() if key != MAX_IMAGE_TOKENS}
    return replace(options, settings=own)


def _end_to_end(pieces: Sequence[Tensor]) -> Tensor:
    import torch  # which the front process must not load

    return torch.cat(list(pieces)) if len(pieces) > 1 else pieces[0]


def _template_source(template: str | None) -> str | None:
    """--chat-template is a path or the template itself."""
    if template is None or "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"The chat template {template!r} is neither Jinja nor a readable file: {error}"
        ) from error
