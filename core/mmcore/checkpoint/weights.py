"""The view through which layers take their tensors, one at a time, as they are built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from mmcore.checkpoint.adaptable import AdaptableLayers
from mmcore.checkpoint.quantised.catalogue import Catalogue
from mmcore.checkpoint.quantised.weight import QuantisedWeight, Region
from mmcore.checkpoint.quantization import Component, QuantizationConfig
from mmcore.checkpoint.shards import Ranks
from mmcore.checkpoint.sources import LazyTensor, Shape, TensorSource
from mmcore.errors import StartupError
from mmcore_kernels import Kernels, Matrix, QuantScheme
from mmcore_kernels.stored import DenseData, MatrixData, MatrixPart, Shard, StoredMatrix

# Buffers that older versions of transformers saved; they follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", "position_ids")


@dataclass(frozen=True)
class Weights:
    """The tensors under one name prefix, with the back end and dtype to build on."""

    _source: TensorSource
    kernels: Kernels
    dtype: torch.dtype
    _all_ranks: Ranks = field(default_factory=Ranks)
    _quantization: QuantizationConfig = field(default_factory=QuantizationConfig)
    _component: Component = "other"
    ranks: Ranks = field(default_factory=Ranks)  # those that the layers built here are spread over
    _prefix: str = ""
    _used: set[str] = field(default_factory=set)
    _stored_names: Mapping[str, str] = field(default_factory=dict)
    _adaptable: AdaptableLayers | None = None  # set if adapters are enabled
    _catalogue: Catalogue | None = None  # set if the checkpoint is quantised
    # Whether the engine would draft with a `DraftHead`. If not, its tensors are to be skipped.
    wants_draft_head: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self._catalogue is None:
            catalogue = Catalogue.of(self._source, self._quantization.published)
            object.__setattr__(self, "_catalogue", catalogue)

    @property
    def device(self) -> torch.device:
        return self.kernels.device

    def at(self, *names: str | int) -> Weights:
        """Step down a level. Of several spellings, takes the first that is there; "" always is."""
        present = (name for name in names if len(names) == 1 or name == "" or self.has(str(name)))
        name = next(present, names[0])
        return replace(self, _prefix=f"{self._full(str(name))}.") if name != "" else self

    def renamed(self, stored_names: Mapping[str, str]) -> Weights:
        """From here down, a level that the layers call by a key is stored under its value."""
        return replace(self, _stored_names={**self._stored_names, **stored_names})

    def sharded(self) -> Weights:
        """From here down is the decoder: attention and gated MLPs are spread over the ranks."""
        return replace(self, ranks=self._all_ranks, _component="decoder")

    def tower(self) -> Weights:
        """From here down is a vision tower, whose matrices are quantised as a tower's are."""
        return self._in_component("tower")

    def shapes(self) -> dict[str, Shape] | None:
        """The shape of each tensor from here down, by name. None under --load-format dummy.

        A quantised weight has the name and shape of the original.
        """
        if (shapes := self._source.shapes) is None:
            return None
        prefix = self._prefix
        if catalogue := self._catalogue:
            own = {n: w.shape for n, w in catalogue.weights.items() if n.startswith(prefix)}
            shapes = catalogue.floats | own
        return {n.removeprefix(prefix): s for n, s in shapes.items() if n.startswith(prefix)}

    def read_any(self, name: str, shape: Shape) -> Tensor:
        """Like `read`, for a tensor that may hold integers, such as a saved table of indices."""
        if self.is_quantised(name):
            return self.read(name, shape)
        return self._open(name, shape).read()

    def has(self, name: str) -> bool:
        return self.is_quantised(name) or any(True for _ in self._under(name))

    def is_quantised(self, name: str) -> bool:
        """Whether the checkpoint stores this tensor as codes and scales."""
        return self._catalogue is not None and self._full(name) in self._catalogue.weights

    def read(self, name: str, shape: Shape, *part: range) -> Tensor:
        """The tensor as stored, on the host. Copy it, as `parameter` does, to keep it.

        `part` reads only these indices of its leading axes. A quantised weight is made dense, in
        `dtype`, so `Linear.load` is the way to keep one packed.
        """
        if self.is_quantised(name):
            return self._open_quantised(name, shape).read_dense(self.dtype, *part)
        return self._open(name, shape).read_floats(*part)

    def parameter(self, name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        """A copy of the tensor, on the device."""
        return self.read(name, shape).to(self.device, dtype, copy=True)

    def skip(self, name: str) -> None:
        """Declare a tensor, or everything under a prefix, as not needed."""
        self._used.update(self._under(name))
        if self._catalogue and (weight := self._catalogue.weights.get(self._full(name))):
            self._used.update(weight.tensors)
        if self._adaptable:
            self._adaptable.skip(self._full(name))

    def check_all_used(self) -> None:
        stored = set(self._source.shapes or ())
        if self._catalogue:
            stored -= self._catalogue.spare
        left = sorted(n for n in stored if n not in self._used and not n.endswith(_DERIVED))
        if left:
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise StartupError(
                f"The checkpoint has tensors that its config does not account for: "
                f"{', '.join(left[:3])}{more}. Check that the config belongs to these weights."
            )

    def _open(self, name: str, shape: Shape) -> LazyTensor:
        """Check that the tensor is there with this shape, and count it as used."""
        name = self._full(name)
        shapes = self._source.shapes
        if shapes is not None and name not in shapes:
            raise StartupError(
                f"The checkpoint lacks the tensor {name}. It is incomplete, or its config "
                f"describes another model."
            )
        if shapes is not None:
            _check_shape(name, shapes[name], shape)
        self._used.add(name)
        return LazyTensor(self._source, name, shape)

    def _open_quantised(self, name: str, shape: Shape) -> QuantisedWeight:
        assert self._catalogue is not None
        weight = self._catalogue.weights[self._full(name)]
        _check_shape(weight.name, weight.shape, shape)
        self._used.update(weight.tensors)
        # The conformance kit puts a source of its own in front of the catalogue's.
        return weight.reading_from(self._source)

    def _stored_shape(self, name: str) -> Shape | None:
        if self._catalogue and (weight := self._catalogue.weights.get(self._full(name))):
            return weight.shape
        return (self._source.shapes or {}).get(self._full(name))

    def _reader(self, name: str, shape: Shape) -> Callable[[Region], MatrixData]:
        """Opens a weight of two axes, or three for stacked experts, in whatever format it has."""
        if self.is_quantised(name):
            return self._open_quantised(name, shape).read
        return partial(_read_floats, self._open(name, shape))

    def _matrix(
        self, shape: tuple[int, int], rows: range | None = None, columns: range | None = None
    ) -> StoredMatrix:
        """This layer's [outputs, inputs] weight, or a shard of it, in whatever format it has."""
        rows = range(shape[0]) if rows is None else rows
        columns = range(shape[1]) if columns is None else columns
        shard = Shard(self._prefix.removesuffix("."), shape, rows, columns)
        read = self._reader("weight", shape)
        part = MatrixPart(shard, lambda rows, columns: read(Region(rows, columns)))
        return StoredMatrix((part,), self.dtype)

    def _in_component(self, component: Component) -> Weights:
        return replace(self, _component=component)

    @property
    def _scheme(self) -> QuantScheme | None:
        return self._quantization.schemes.get(self._component)

    def _pack(
        self, weight: StoredMatrix, bias: Tensor | None = None, *, gated: bool = False
    ) -> Matrix:
        return self.kernels.pack(weight, bias, gated=gated, scheme=self._scheme)

    def _full(self, name: str) -> str:
        levels = (self._stored_names.get(level, level) for level in name.split("."))
        return self._prefix + ".".join(filter(None, levels))

    def _under(self, name: str) -> Iterable[str]:
        full = self._full(name)
        return (n for n in self._source.shapes or () if n == full or n.startswith(f"{full}."))


def _check_shape(name: str, stored: Shape, wanted: Shape) -> None:
    if stored != wanted:
        raise StartupError(
            f"The tensor {name} has shape {list(stored)}, but the config implies {list(wanted)}. "
            f"Check that the config belongs to these weights."
        )


def _read_floats(tensor: LazyTensor, region: Region) -> DenseData:
    if region.expert is None:
        return DenseData(tensor.read_floats(region.rows, region.columns))
    expert = range(region.expert, region.expert + 1)
    if region.transposed:
        return DenseData(tensor.read_floats(expert, region.columns, region.rows)[0].T)
    return DenseData(tensor.read_floats(expert, region.rows, region.columns)[0])
