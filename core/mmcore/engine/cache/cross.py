"""Cross-attention's keys and values: a request's images, end to end over blocks of their own."""

from __future__ import annotations

from collections.abc import Sequence

from mmcore.engine.cache.base import GroupCache
from mmcore.step import UNENDING, CacheOp, CrossKeys, CrossWrite, PlacedImage


class CrossCache(GroupCache):
    """Each image is written once, before the first token that attends to it.

    These blocks never enter the prefix cache. After a hit, the images that later tokens attend to
    are written again.
    """

    _images: Sequence[PlacedImage] = ()
    _keys = CrossKeys((), ())
    _planned = _written = 0  # leading images

    def blocks_needed(self, hit: int) -> int:
        return self.group.image_blocks([image.plan for image in self._attended_from(hit)])

    def allocate(self, hit: int, cached: list[int], new: list[int]) -> None:
        self._images, places, row = self._attended_from(hit), [], 0
        for image in self._images:
            places.append((image.span, range(row, row + image.plan.cross_rows)))
            row += image.plan.cross_rows
        self._keys = CrossKeys(new, places)

    def chunk_end(self, stop: int, ops: list[CacheOp]) -> int:
        """Every image whose span starts before `stop` has been encoded."""
        for image in self._images[self._planned :]:
            if image.span.start >= stop:
                break
            if any(op.image for op in ops):  # memory was profiled for one image a step
                return image.span.start
            _, rows = self._keys.places[self._planned]
            run_id, blocks = self.state.run_id, self._keys.blocks
            adapter = self.state.request.adapter
            ops.append(CrossWrite(run_id, self.group.index, image, blocks, rows, adapter=adapter))
            self._planned += 1
        return stop

    def view(self, start: int, stop: int) -> CrossKeys | None:
        attends = self._images and self._keys.places[0][0].start < stop
        return self._keys if attends else None

    def commit_op(self, op: CacheOp) -> None:
        self._written += 1

    def steady_until(self) -> int:
        return UNENDING

    def roll_back(self) -> None:
        self._planned = self._written

    def free(self) -> None:
        self.pool.release(self._keys.blocks)
        self._images, self._keys = [], CrossKeys((), ())
        self._planned = self._written = 0

    def _attended_from(self, position: int) -> list[PlacedImage]:
        images = self.state.request.images
        return [image for image in images if image.plan.cross_rows and image.span.stop > position]
