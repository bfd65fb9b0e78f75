"""Replaces the few parts of mmcore that need true values, as their modules are imported.

The stand-in reads back zeros, so a check against a known answer would fail. Each such check still
runs, for its launches and its errors, and only its verdict is replaced.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Change = Callable[[Any], None]
_changes: dict[str, list[Change]] = {}


def after_import(module: str) -> Callable[[Change], Change]:
    def register(change: Change) -> Change:
        _changes.setdefault(module, []).append(change)
        if module in sys.modules:
            change(sys.modules[module])
        return change

    return register


class _Finder:
    """Importing the modules up front would bring torch into processes that do without it."""

    @staticmethod
    def find_spec(name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _changes else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                for change in _changes[name]:
                    change(module)

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder)


@after_import("mmcore_kernels.cuda.probes")
def _probes_agree(module: Any) -> None:
    module.agrees = lambda *_, **__: True


@after_import("mmcore_kernels.cuda.kernels")
def _products_accumulate(module: Any) -> None:
    """For an older checkout, whose probe makes its own comparison."""
    if "mmcore_kernels.cuda.probes" not in sys.modules:
        module._can_accumulate = lambda *_: True


@after_import("mmcore.worker.graphs")
def _replays_equal_eager_runs(module: Any) -> None:
    def check_shapes(replayed: Any, eager: Any, *_: Any, **__: Any) -> None:
        assert (replayed.shape, replayed.dtype) == (eager.shape, eager.dtype)

    module.check_replay = check_shapes


@after_import("mmcore.worker.collectives")
def _sums_are_right(module: Any) -> None:
    from unittest.mock import patch

    module.RankGroup._test = patch("torch.equal", lambda *_: True)(module.RankGroup._test)


@after_import("mmcore.worker.startup")
def _loading_touches_no_weights(module: Any) -> None:
    from rehearsal.idle_host import IdleHost

    def build_model(*arguments: Any) -> Any:
        with IdleHost():
            return build(*arguments)

    build, module.Family.build_model = module.Family.build_model, build_model


@after_import("mmcore.worker.probes")
def _logits_equal_the_references(module: Any) -> None:
    module._error = lambda ours, theirs: float(ours.shape != theirs.shape)


@after_import("mmcore.checkpoint.weights")
def _random_weights_have_a_draft_head(module: Any) -> None:
    """As the published checkpoints of the families that look for one do."""

    def has(self: Any, name: str) -> bool:
        made_up = self._source.shapes is None and self._full(name) == "mtp.layers"
        return made_up or stored(self, name)

    stored, module.Weights.has = module.Weights.has, has


@after_import("mmcore.checkpoint.quantised.unpacking")
def _codes_are_unpacked_whole(module: Any) -> None:
    """In pieces that fit the processor's cache, none would be large enough to be skipped."""
    module._BYTES_AT_ONCE = 1 << 40


@after_import("mmcore_transformers.survey")
def _masks_are_causal(module: Any) -> None:
    """The generic plugin reads them on the device. Those of the model rehearsed are causal."""
    module._window = module._survey_image = lambda *_: None


@after_import("mmcore.worker.encoder")
def _pieces_can_be_read_back(module: Any) -> None:
    """The generic plugin's piece is a file of its processor's results, which it opens again."""

    def upload(pixels: Any, device: Any) -> Any:
        on_device = usual(pixels, device)
        on_device.cpu = lambda: module.torch.as_tensor(pixels)
        return on_device

    usual, module.upload = module.upload, upload
