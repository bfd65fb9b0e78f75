"""Rotary positions in a request whose images have `rope_offsets`."""

from __future__ import annotations

from collections.abc import Sequence

from mmcore.step import Chunk, PlacedImage


class RopePositions:
    """They follow from the images' plans alone, so any chunk can be placed, in any order."""

    def __init__(self, images: Sequence[PlacedImage]) -> None:
        self._runs: list[tuple[range, Sequence[Sequence[int]], int]] = []  # with the shift after it
        shift = 0
        for image in images:
            run, offsets = image.run, image.plan.rope_offsets
            length = image.plan.rope_length
            shift += (1 + max(map(max, offsets)) if length is None else length) - len(run)
            self._runs.append((run, offsets, shift))

    def place(self, chunk: Chunk) -> None:
        """Set the chunk's `shift` or, if it overlaps a run, its `coordinates`."""
        start, stop = chunk.start, chunk.stop
        last_run, _, last_shift = self._runs[-1]
        if start >= last_run.stop:
            chunk.shift = last_shift
            return
        shift, done = 0, start
        coordinates: list[list[int]] = [[] for _ in self._runs[0][1]]
        for run, offsets, shift_after in self._runs:
            if run.start >= stop:
                break
            if run.stop > start:
                inside = slice(max(start - run.start, 0), stop - run.start)
                for axis, own in zip(coordinates, offsets, strict=True):
                    axis += range(done + shift, run.start + shift)
                    axis += [run.start + shift + offset for offset in own[inside]]
                done = run.stop
            shift = shift_after
        if done == start:
            chunk.shift = shift
        else:
            chunk.coordinates = [
                [*axis, *range(done + shift, stop + shift)] for axis in coordinates
            ]
