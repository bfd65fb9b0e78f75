"""Turns a video, as a file or as frames in memory, into the upright RGB frames that are wanted."""

from mmcore.inputs.video.base import Video, VideoLimits
from mmcore.inputs.video.opening import open_video
from mmcore.inputs.video.sources import FrameList, VideoSource, split_videos, video_source

__all__ = [
    "FrameList",
    "Video",
    "VideoLimits",
    "VideoSource",
    "open_video",
    "split_videos",
    "video_source",
]
