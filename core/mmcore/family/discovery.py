"""Finds the installed plugins, and the one that claims a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

import pluggy

from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import StartupError
from mmcore.family.install_hints import FALLBACK_PACKAGE, has_vision_tower, package_for
from mmcore.log import logger
from mmcore.plugin import API_VERSION, Claim, hookspecs

_IMAGE_HOOKS = ("mmcore_plan_image", "mmcore_cut_image", "mmcore_dummy_images")
_VERSION_NAME = "MMCORE_API_VERSION"
_TRANSFORMERS = "transformers"  # the value of --model-impl, and the plugin that it names


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """An entry point of the `mmcore` group. It has either `hooks` or a `failure`."""

    name: str
    distribution: str
    version: str
    api_version: int
    families: Sequence[str] = ()
    hooks: pluggy.HookRelay | None = None
    failure: str | None = None
    is_fallback: bool = False


Answers = list[tuple[Plugin, Claim | StartupError]]


def discover() -> list[Plugin]:
    """Every installed plugin, in order of name, whether or not it loads."""
    # A checkout beside an install declares one module twice, and is still one plugin.
    entries = {(entry.name, entry.value): entry for entry in entry_points(group="mmcore")}
    return sorted(map(_load, entries.values()), key=lambda plugin: plugin.name)


def _load(entry: EntryPoint) -> Plugin:
    plugin = Plugin(
        name=entry.name,
        distribution=entry.dist.name if entry.dist else entry.module,
        version=entry.dist.version if entry.dist else "",
        api_version=_written_api_version(entry.module),
    )
    # A manager of its own keeps one plugin's hooks from answering for another's model.
    manager = pluggy.PluginManager("mmcore")
    manager.add_hookspecs(hookspecs)
    try:
        if plugin.api_version <= API_VERSION:
            module = entry.load()
            plugin = replace(plugin, api_version=int(getattr(module, _VERSION_NAME, 1)))
        if plugin.api_version > API_VERSION:
            needs = f"it needs plugin API {plugin.api_version}, but this mmcore has {API_VERSION}"
            return replace(plugin, failure=f"{needs}. Upgrade mmcore.")
        manager.register(module, entry.name)
        manager.check_pending()
        families = tuple(map(str, manager.hook.mmcore_families() or [entry.name]))
        is_fallback = bool(manager.hook.mmcore_is_fallback())
    except (Exception, SystemExit) as error:
        return replace(plugin, failure=f"{type(error).__name__}: {error}")
    return replace(plugin, families=families, hooks=manager.hook, is_fallback=is_fallback)


def _written_api_version(module: str) -> int:
    """Read from the source, because a plugin for a newer API may not be importable at all."""
    package, *levels = module.split(".")
    try:
        spec = find_spec(package)
        for level in levels:
            spec = spec and PathFinder.find_spec(level, spec.submodule_search_locations or [])
        source = Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""
    except (ImportError, OSError, ValueError):
        return 1
    stated = re.search(rf"^{_VERSION_NAME}\b[^=\n]*= *(\d+)", source, re.MULTILINE)
    return int(stated[1]) if stated else 1


def find_claim(
    checkpoint: Checkpoint, chosen: str | None, model_impl: str = "auto", *, quiet: bool
) -> tuple[pluggy.HookRelay, Claim]:
    """`chosen` names the only plugin to ask, by its entry point or its distribution."""
    installed = discover()
    if model_impl == _TRANSFORMERS:
        answers, problems = _ask_transformers(installed, checkpoint, chosen)
    elif chosen:
        answers, problems = _ask(_named(chosen, installed), checkpoint)
        if not answers:
            refusal = f"The plugin {chosen} does not serve {checkpoint.name}. Leave --plugin out."
            raise StartupError("\n".join(problems) or refusal)
    else:
        answers, problems = _ask_in_turn(installed, checkpoint, fall_back=model_impl == "auto")
    for problem in [] if quiet else problems:
        logger.warning("%s", problem)
    if len(answers) > 1:
        names = [plugin.name for plugin, _ in answers]
        if len(set(names)) < len(names):
            names = [plugin.distribution for plugin, _ in answers]
        raise StartupError(
            f"The plugins {' and '.join(names)} each claim {checkpoint.name}. Choose one with "
            f"{' or '.join(f'--plugin {name}' for name in names)}."
        )
    [(plugin, claim)] = answers
    if isinstance(claim, StartupError):
        raise claim
    assert plugin.hooks
    for hook in ("mmcore_build_model", *(_IMAGE_HOOKS if claim.image_marker else ())):
        if not getattr(plugin.hooks, hook).get_hookimpls():
            raise StartupError(
                f"The plugin {plugin.name} claims {checkpoint.name} but lacks {hook}."
            )
    return plugin.hooks, claim


def _named(chosen: str, installed: Sequence[Plugin]) -> list[Plugin]:
    def plain(name: str) -> str:
        return name.lower().replace("-", "_")

    found = [p for p in installed if plain(chosen) in (plain(p.name), plain(p.distribution))]
    if not found:
        names = ", ".join(plugin.name for plugin in installed) or "none"
        raise StartupError(f"--plugin is {chosen!r}, which is not installed. Installed: {names}.")
    return found


def _ask_transformers(
    installed: Sequence[Plugin], checkpoint: Checkpoint, chosen: str | None
) -> tuple[Answers, list[str]]:
    plugins = [plugin for plugin in installed if plugin.name == _TRANSFORMERS]
    if not plugins:
        raise StartupError(
            f"--model-impl transformers needs {FALLBACK_PACKAGE}. Install it, or drop the flag."
        )
    if chosen and _named(chosen, installed) != plugins:
        raise StartupError(
            f"--model-impl transformers and --plugin {chosen} disagree. Leave one of them out."
        )
    answers, problems = _ask(plugins, checkpoint)
    if not answers:
        refusal = f"transformers has no model for {checkpoint.name}. Leave --model-impl out."
        raise StartupError("\n".join(problems) or refusal)
    return answers, problems


def _ask_in_turn(
    installed: Sequence[Plugin], checkpoint: Checkpoint, *, fall_back: bool
) -> tuple[Answers, list[str]]:
    """A refusal by the family's own plugin stands, since that plugin knows the family best."""
    own = [plugin for plugin in installed if not plugin.is_fallback]
    fallbacks = [plugin for plugin in installed if plugin.is_fallback]
    answers, problems = _ask(own, checkpoint)
    if answers:
        return answers, problems
    if fall_back:
        answers, failures = _ask(fallbacks, checkpoint)
        problems += failures
    elif fallbacks:
        problems.append(f"--model-impl vllm rules out the plugin {fallbacks[0].name}.")
    if answers and isinstance(answers[0][1], Claim):
        return answers, problems
    reasons = [str(refusal) for _, refusal in answers]
    raise StartupError("\n".join([_unclaimed(checkpoint, installed), *reasons, *problems]))


def _ask(plugins: Sequence[Plugin], checkpoint: Checkpoint) -> tuple[Answers, list[str]]:
    """The claims, and a line for each plugin that failed. A refusal counts if nobody claims."""
    claims: Answers = []
    refusals: Answers = []
    problems = []
    for plugin in plugins:
        failure = plugin.failure
        try:
            if plugin.hooks and (claim := plugin.hooks.mmcore_claim(checkpoint=checkpoint)):
                if not isinstance(claim, Claim):
                    raise TypeError(f"mmcore_claim returned {claim!r:.60}, not a Claim")
                claims.append((plugin, claim))
        except StartupError as refusal:
            refusals.append((plugin, refusal))
        except (Exception, SystemExit) as error:
            failure = f"{type(error).__name__}: {error} (while reading this config)"
        if failure:
            problems.append(f"The plugin {plugin.name} failed and was skipped: {failure}")
    return claims or refusals[:1], problems


def _unclaimed(checkpoint: Checkpoint, plugins: Sequence[Plugin]) -> str:
    families = sorted(family for plugin in plugins for family in plugin.families)
    installed = f"Installed families: {', '.join(families) or 'none'}."
    package = package_for(checkpoint)
    if not checkpoint.config and not package:
        return f"{checkpoint.name} has no config.json, so it is not a checkpoint. {installed}"
    if not package and has_vision_tower(checkpoint):
        package = None if any(p.name == _TRANSFORMERS for p in plugins) else FALLBACK_PACKAGE
    architecture = ", ".join(checkpoint.architectures) or checkpoint.config.get("model_type")
    remedy = f"To serve it, install {package}." if package else "Install a plugin for its family."
    return (
        f"No installed plugin serves {checkpoint.name}, whose architecture is "
        f"{architecture or 'not stated'}. {installed} {remedy}"
    )
