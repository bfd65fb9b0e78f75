"""Images that keep about their own size, within limits on their area, as one piece each."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from PIL import Image

from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import InvalidRequest, StartupError
from mmcore.log import logger
from mmcore.plugin.resizing import resize
from mmcore.plugin.types import ImageOptions, ImagePlan, PiecePlan, Pixels

_LARGEST_AREA = 1 << 26
_LOW_DETAIL_TOKENS = 256
_THINNEST = 200  # transformers refuses a greater ratio of the edges

_Size = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class AreaLayout:
    """The image hooks for a processor that uses transformers' `smart_resize`.

    An image's edges are rounded to whole tokens, and it is scaled if its area is out of bounds.
    Its tokens lie row by row, and have rope offsets on three axes: time, row and column.
    """

    SETTINGS: ClassVar[Sequence[str]] = ("min_pixels", "max_pixels", "size")  # for the `Claim`

    patch_size: int
    merge: int  # this many patches along each edge become one token
    min_pixels: int
    max_pixels: int
    resample: int = Image.Resampling.BICUBIC
    # The most tokens unless the user states `max_pixels`. A tower's time grows with the square of
    # the area, and published limits are often beyond a CPU.
    default_tokens: int = 2048

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        patch_size: int,
        merge: int,
        *,
        default_areas: tuple[int, int],
        default_tokens: int = 2048,
    ) -> AreaLayout:
        """Read the image processor's settings, which must agree with the tower's patches.

        `default_areas` are the least and most pixels, for a processor that does not state them.
        """
        stated, patch = checkpoint.image_config, patch_size
        areas = _read_areas(stated, *default_areas, largest=math.inf)
        needs = {
            f"patch_size to be {patch}": stated.get("patch_size", patch) == patch,
            f"merge_size to be {merge}": stated.get("merge_size", merge) == merge,
            "size to be whole numbers of pixels": areas is not None,
        }
        if unmet := [need for need, met in needs.items() if not met]:
            raise StartupError(
                f"{checkpoint.name} needs its image processor's {' and '.join(unmet)}. Use the "
                f"config files that were published with the model."
            )
        assert areas
        resample = stated.get("resample")
        return cls(
            patch_size=patch,
            merge=merge,
            min_pixels=min(areas[0], _LARGEST_AREA),
            max_pixels=min(areas[1], _LARGEST_AREA),  # a huge one stands for no limit
            resample=Image.Resampling.BICUBIC if resample is None else resample,
            default_tokens=default_tokens,
        )

    def plan(self, token_id: int, width: int, height: int, options: ImageOptions) -> ImagePlan:
        """For `mmcore_plan_image`. The plan's `layout` is the resized width and height."""
        size = width, height
        return self._plan(token_id, size, self._cells(size, self._areas(options)), options)

    def _plan(self, token_id: int, size: _Size, cells: _Size, options: ImageOptions) -> ImagePlan:
        (columns, rows), cell = cells, self._cell
        tokens = columns * rows
        wanted = options.scaled(min(tokens, _LOW_DETAIL_TOKENS) if options.low_detail else tokens)
        if wanted < tokens:
            columns, rows = (min(n, wanted) for n in self._shrunk(size, wanted * cell**2))
        run = range(columns * rows)
        return ImagePlan(
            token_ids=[token_id] * len(run),
            feature_positions=run,
            pieces=[PiecePlan(cost=len(run) * self.merge**2, rows=len(run))],
            rope_offsets=[[0] * len(run), [n // columns for n in run], [*range(columns)] * rows],
            layout=(columns * cell, rows * cell),
        )

    def cut(self, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
        """For `mmcore_cut_image`: one piece, uint8 [height, width, 3]."""
        return [resize(image, plan.layout, self.resample)]

    def dummy_images(self, options: ImageOptions) -> list[Image.Image]:
        """For `mmcore_dummy_images`. The log says if `default_tokens` has lowered the limit."""
        areas = self._areas(options)
        if areas[1] < self.max_pixels and areas == self._areas(ImageOptions()):
            logger.warning(
                "Images are shrunk to at most %d pixels (%d tokens), although the checkpoint "
                "allows %d. To change that, use --mm-processor-kwargs '{\"max_pixels\": N}'.",
                *(areas[1], self.default_tokens, self.max_pixels),
            )
        # Only the area counts, and a single row can have any number of tokens.
        return [Image.new("RGB", (self._most_tokens(areas) * self._cell, 1))]

    @property
    def _cell(self) -> int:
        """Pixels along the edge of one token."""
        return self.patch_size * self.merge

    def _areas(self, options: ImageOptions) -> tuple[int, int]:
        most = min(self.max_pixels, self.default_tokens * self._cell**2)
        areas = _read_areas(options.settings, min(self.min_pixels, most), most)
        if areas is None:
            raise InvalidRequest(
                "min_pixels and max_pixels, or size's shortest_edge and longest_edge, must be "
                "whole numbers of pixels, from 1 to 8192 x 8192.",
                "mm_processor_kwargs",
            )
        return areas

    def _most_tokens(self, areas: tuple[int, int]) -> int:
        """Rounding can pass the limit: where an image is enlarged, or shrinks to under a row."""
        least, most = (area / self._cell**2 for area in areas)
        enlarged = least + math.sqrt(least) * (_THINNEST**0.5 + _THINNEST**-0.5) + 1
        return int(max(most, enlarged, math.sqrt(most * _THINNEST), _THINNEST**0.5))

    def _shrunk(self, size: _Size, area: int, frames: int = 1) -> _Size:
        ratio = math.sqrt(frames * size[0] * size[1] / area)
        columns, rows = (max(1, math.floor(edge / ratio / self._cell)) for edge in size)
        return columns, rows

    def _cells(self, size: _Size, areas: tuple[int, int], frames: int = 1) -> _Size:
        """Columns and rows of tokens, where that many `frames` share the areas.

        Rounds floating-point quotients as transformers does.
        """
        cell, (width, height) = self._cell, size
        columns, rows = round(width / cell), round(height / cell)
        if max(size) / min(size) > _THINNEST:
            most = self._most_tokens((areas[0] // frames, areas[1] // frames))
            if columns * rows > most:
                columns, rows = self._shrunk(size, most * cell**2)
            return min(max(columns, 1), most), min(max(rows, 1), most)
        if frames * columns * rows * cell**2 > areas[1]:
            return self._shrunk(size, areas[1], frames)
        if frames * columns * rows * cell**2 < areas[0]:
            ratio = math.sqrt(areas[0] / (frames * width * height))
            return math.ceil(width * ratio / cell), math.ceil(height * ratio / cell)
        return columns, rows


def _read_areas(
    settings: Mapping[str, Any], least: int, most: int, largest: float = _LARGEST_AREA
) -> tuple[int, int] | None:
    """The least and most pixels, as transformers' processor takes them; None if malformed."""
    size = {} if settings.get("size") is None else settings["size"]
    if not isinstance(size, Mapping):
        return None

    def area(name: str, edge: str, default: int) -> Any:
        stated = (settings.get(name), size.get(edge), size.get(name), default)
        return next(value for value in stated if value is not None)

    areas = area("min_pixels", "shortest_edge", least), area("max_pixels", "longest_edge", most)
    return areas if all(type(one) is int and 0 < one <= largest for one in areas) else None
