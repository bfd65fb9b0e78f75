"""Discovers plugins, and binds the one that claims a checkpoint to that checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from mmcore.args import EngineArgs
from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import InvalidRequest, StartupError
from mmcore.install_hints import package_for
from mmcore.log import logger
from mmcore.plugin import API_VERSION, Claim, Graphs, ImageOptions, ImagePlan, Pixels, hookspecs
from mmcore.plugin.tools import ToolFormat
from mmcore.tokenizing.base import Tokenizer
from mmcore.tokenizing.hub import HubTokenizer

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from mmcore.layers import Model, Weights

_IMAGE_HOOKS = ("mmcore_plan_image", "mmcore_cut_image", "mmcore_dummy_images", "mmcore_merge")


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


def discover() -> tuple[dict[str, pluggy.HookRelay], dict[str, str]]:
    """Each installed plugin's hooks by name, and why the others did not load."""
    plugins, failures = {}, {}
    for entry in entry_points(group="mmcore"):
        # A manager of its own keeps one plugin's hooks from answering for another's model.
        manager = pluggy.PluginManager("mmcore")
        manager.add_hookspecs(hookspecs)
        try:
            manager.register(entry.load(), entry.name)
            manager.check_pending()
        except (Exception, SystemExit) as error:
            failures[entry.name] = f"{type(error).__name__}: {error}"
        else:
            plugins[entry.name] = manager.hook
    return plugins, failures


class Family:
    """A claimed checkpoint. Calls the plugin's hooks and checks what they return."""

    def __init__(self, args: EngineArgs, source: Source, *, quiet: bool = False) -> None:
        self.source = source
        self.checkpoint = source.checkpoint
        self._hooks, self.claim = _claim(source.checkpoint, quiet)
        self.claim.decoder.check_shardable(args.tensor_parallel_size)
        self.takes_images = self.claim.image_marker is not None and args.image_limit > 0
        self._settings = dict(args.mm_processor_kwargs or {})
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
        if unknown := [key for key in merged if key not in self.claim.image_settings]:
            known = ", ".join(self.claim.image_settings) or "none"
            raise InvalidRequest(
                f"mm_processor_kwargs has {unknown[0]!r:.60}, which {self.claim.family} does not "
                f"know. Its settings are: {known}.",
                "mm_processor_kwargs",
            )
        return ImageOptions(low_detail=low_detail, settings=merged)

    def build_model(self, weights: Weights) -> Model:
        model: Model = self._at_start_up("mmcore_build_model", weights=weights)
        if not hasattr(model, "decoder"):
            raise self._unusable("mmcore_build_model", model)
        weights.check_all_used()
        return model

    def plan_image(self, width: int, height: int, options: ImageOptions) -> ImagePlan:
        plan: ImagePlan = self._hooks.mmcore_plan_image(
            config=self.claim.config,
            tokenizer=self.tokenizer,
            width=width,
            height=height,
            options=options,
        )
        positions = list(plan.feature_positions)
        inside = all(0 <= position < len(plan.token_ids) for position in positions)
        if not (inside and positions == sorted(set(positions))):
            raise self._broken("mmcore_plan_image", "positions out of order or outside its run")
        sizes = [size for piece in plan.pieces for size in (piece.cost, piece.rows)]
        if not all(isinstance(n, Integral) for n in (*sizes, *plan.token_ids, plan.cross_rows)):
            raise self._broken("mmcore_plan_image", "a size or a token id that is not an integer")
        if min(plan.token_ids, default=0) < 0 or min(sizes, default=1) < 1:
            raise self._broken("mmcore_plan_image", "a negative token id or an empty piece")
        if not (plan.token_ids and plan.pieces) or bool(positions) == bool(plan.cross_rows):
            raise self._broken("mmcore_plan_image", "no tokens, no pieces or no place for its rows")
        return plan

    def cut_image(self, image: Image, plan: ImagePlan) -> Sequence[Pixels]:
        pieces = list(
            self._hooks.mmcore_cut_image(config=self.claim.config, image=image, plan=plan)
        )
        if len(pieces) != len(plan.pieces):
            raise self._broken("mmcore_cut_image", f"{len(pieces)} of {len(plan.pieces)} pieces")
        return pieces

    def dummy_images(self) -> Sequence[Image]:
        images = list(self._at_start_up("mmcore_dummy_images", options=self.image_options()) or ())
        if not images or not all(hasattr(image, "convert") for image in images):
            raise self._unusable("mmcore_dummy_images", images)
        return images

    def merge(self, model: Model, plan: ImagePlan, pieces: Sequence[Tensor]) -> Tensor:
        rows: Tensor = self._hooks.mmcore_merge(
            config=self.claim.config, model=model, plan=plan, pieces=pieces
        )
        planned = (plan.cross_rows or len(plan.feature_positions), model.decoder.width)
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


def _claim(checkpoint: Checkpoint, quiet: bool) -> tuple[pluggy.HookRelay, Claim]:
    if checkpoint.config.get("quantization_config"):
        raise StartupError(
            f"{checkpoint.name} is quantised, which is not supported. Use the original checkpoint."
        )
    plugins, failures = discover()
    claims: dict[str, Claim] = {}
    for name, hooks in plugins.items():
        try:
            if claim := hooks.mmcore_claim(checkpoint=checkpoint):
                if not isinstance(claim, Claim):
                    raise TypeError(f"mmcore_claim returned {claim!r:.60}, not a Claim")
                claims[name] = claim
        except StartupError:
            raise
        except (Exception, SystemExit) as error:
            failures[name] = f"{type(error).__name__}: {error} (while reading this config)"
    problems = [
        f"The plugin {name} failed and was skipped: {why}" for name, why in failures.items()
    ]
    if not claims:
        raise StartupError("\n".join([_unclaimed(checkpoint, plugins), *problems]))
    for problem in [] if quiet else problems:
        logger.warning("%s", problem)
    if len(claims) > 1:
        raise StartupError(
            f"The plugins {' and '.join(claims)} both claim {checkpoint.name}. Uninstall one."
        )
    [(name, claim)] = claims.items()
    if claim.api_version > API_VERSION:
        raise StartupError(
            f"The plugin {name} needs plugin API {claim.api_version}, but this mmcore has "
            f"{API_VERSION}. Upgrade mmcore."
        )
    for hook in ("mmcore_build_model", *(_IMAGE_HOOKS if claim.image_marker else ())):
        if not getattr(plugins[name], hook).get_hookimpls():
            raise StartupError(f"The plugin {name} claims {checkpoint.name} but lacks {hook}.")
    return plugins[name], claim


def _unclaimed(checkpoint: Checkpoint, plugins: Mapping[str, pluggy.HookRelay]) -> str:
    families = sorted(
        family for name, hooks in plugins.items() for family in hooks.mmcore_families() or [name]
    )
    installed = f"Installed families: {', '.join(families) or 'none'}."
    package = package_for(checkpoint)
    if not checkpoint.config and not package:
        return f"{checkpoint.name} has no config.json, so it is not a checkpoint. {installed}"
    architecture = ", ".join(checkpoint.architectures) or checkpoint.config.get("model_type")
    remedy = f"To serve it, install {package}." if package else "Install a plugin for its family."
    return (
        f"No installed plugin serves {checkpoint.name}, whose architecture is "
        f"{architecture or 'not stated'}. {installed} {remedy}"
    )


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
