"""Which of the model's parameters transformers loads each stored tensor into, and how."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


@dataclass(frozen=True)
class Conversion:
    operations: Sequence[Any]
    place: int  # of this tensor among the operations' inputs


class Names:
    def __init__(self, skeleton: Any, stored: Iterable[str]) -> None:
        changes = get_model_conversion_mapping(skeleton)
        self._renamings = [change for change in changes if isinstance(change, WeightRenaming)]
        self._converters = [change for change in changes if isinstance(change, WeightConverter)]
        self._prefix, self.expected = skeleton.base_model_prefix, skeleton.state_dict()
        self.loaded_as = {name: self.convert(name) for name in stored}

    def convert(self, name: str) -> tuple[str, Conversion | None]:
        own, pattern = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self.expected
        )
        if pattern is None:
            return own, None
        converter = next(one for one in self._converters if pattern in one.source_patterns)
        return own, Conversion(converter.operations, converter.source_patterns.index(pattern))
