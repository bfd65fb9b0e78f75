"""Made-up videos."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from PIL import Image

from mmcore.plugin import VideoInfo
from mmcore.testing.pictures import Picture
from mmcore.testing.requests import random_video


@dataclass(frozen=True)
class Clip:
    width: int = 80
    height: int = 50
    frames: int = 50
    rate: float = 10.0
    fps: float | None = None  # this and the rest are what is asked of it
    num_frames: int | None = None
    low_detail: bool = False
    scale: float = 1.0

    def __str__(self) -> str:
        asked = [f"{key}={value:g}" for key, value in self.settings.items()]
        asked += ["low detail"] * self.low_detail
        asked += [f"VideoOptions.scale {self.scale:g}"] * (self.scale < 1)
        video = f"a {self.width}x{self.height} video of {self.frames} frame(s) at {self.rate:g} fps"
        return f"{video} with {' and '.join(asked)}" if asked else video

    @property
    def settings(self) -> dict[str, float]:
        asked = {"fps": self.fps, "num_frames": self.num_frames}
        return {key: value for key, value in asked.items() if value}

    @property
    def info(self) -> VideoInfo:
        return VideoInfo(width=self.width, height=self.height, frames=self.frames, fps=self.rate)

    @property
    def part(self) -> dict[str, Any]:
        return random_video(0, (self.width, self.height), self.frames, self.rate, **self.settings)

    def draw(self, frame: int) -> Image.Image:
        return Picture(self.width, self.height, seed=frame).draw()
