"""Decides whether a batch takes the videos that it finds, and whether its rows count frames."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

from mmcore.args import EngineArgs
from mmcore.batch.output import earlier_setting
from mmcore.family import Family, Source

FRAME_COLUMNS = ("frames", "frames_wanted")


class VideoPolicy:
    """Without a flag, a batch goes on as it was begun. Release 1.0 skipped videos."""

    def __init__(
        self, engine: EngineArgs, output: Path, *, wanted: bool | None, animations: bool
    ) -> None:
        self._engine, self._output, self._flag = engine, output, wanted
        self.animations = animations
        earlier = earlier_setting(output, "videos")
        self.begun_with_videos = wanted is not False if earlier is None else bool(earlier)
        self._earlier_columns = earlier_setting(output, "frame_columns")

    @cached_property
    def model_refusal(self) -> str | None:
        """Why the model takes no video. It reads the checkpoint's settings, but no weights."""
        family = Family(self._engine, Source.locate(self._engine), quiet=True)
        if family.takes_videos:
            return None
        if family.claim.video_marker is None:
            return f"{self._engine.model} takes no video"
        return "the engine's flags allow no video"

    @cached_property
    def why_skipped(self) -> str | None:
        """For the videos that a search finds. None if they are answered."""
        if self._flag is False:
            return "--no-videos is given"
        if self._flag is None and not self.begun_with_videos:
            return f"{self._output} was begun without them (--videos takes them up)"
        return self.model_refusal

    def settings(self, has_videos: bool) -> dict[str, Any]:
        """A batch of images alone keeps the columns that it has always had."""
        columns = has_videos if self._earlier_columns is None else self._earlier_columns
        return {
            "videos": self.begun_with_videos,
            "animations_as_videos": self.animations,
            "frame_columns": columns,
        }
