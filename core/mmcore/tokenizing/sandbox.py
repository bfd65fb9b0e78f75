"""Imports transformers' renderer of chat templates without the rest of transformers."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

_PACKAGE, _MODULE = "transformers", "utils.chat_template_utils"
_ALIAS = "_mmcore_transformers_alias"


@cache
def template_renderer() -> Callable[..., Any]:
    """The package's own `__init__` reads every model's source, which takes a third of a second.

    So the module is imported through empty packages of another name, over the same folders.
    """
    if _PACKAGE not in sys.modules:
        with suppress(Exception):  # another release may need its `__init__`
            _add_empty_packages()
            return _renderer_in(_ALIAS)
    return _renderer_in(_PACKAGE)


def _renderer_in(package: str) -> Callable[..., Any]:
    render: Callable[..., Any] = import_module(f"{package}.{_MODULE}").render_jinja_template
    return render


def _add_empty_packages() -> None:
    found = find_spec(_PACKAGE)
    assert found and found.origin
    root = Path(found.origin).parent
    for name, folder in ((_ALIAS, root), (f"{_ALIAS}.utils", root / "utils")):
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules.setdefault(name, module_from_spec(spec))
