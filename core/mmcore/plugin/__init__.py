"""The public plugin API. With `mmcore.layers`, it is all that a plugin may import.

Importing it does not import torch, so a plugin's hooks module stays quick to load.
"""

from mmcore.checkpoint.files import Checkpoint
from mmcore.checkpoint.merging_config import MergingTowerConfig
from mmcore.checkpoint.text_config import TextConfig
from mmcore.checkpoint.vision_config import VisionConfig
from mmcore.errors import InvalidRequest, StartupError
from mmcore.plugin.area_layout import AreaLayout
from mmcore.plugin.area_video import AreaVideoLayout
from mmcore.plugin.hookspecs import hookimpl
from mmcore.plugin.mrope import mrope_axes
from mmcore.plugin.resizing import resize, resize_frame
from mmcore.plugin.thinking import ThinkingFormat
from mmcore.plugin.tools import ToolFormat
from mmcore.plugin.types import (
    API_VERSION,
    Claim,
    Graphs,
    ImageOptions,
    ImagePlan,
    PiecePlan,
    Pixels,
    Probe,
)
from mmcore.plugin.video import FrameGroup, VideoInfo, VideoOptions, VideoPlan
from mmcore.tokenizing.base import (
    ChatOptions,
    Encoded,
    Message,
    Tokenizer,
    image_slot,
    video_slot,
)
from mmcore.tokenizing.hub import Encode, HubTokenizer

__all__ = [
    "API_VERSION",
    "AreaLayout",
    "AreaVideoLayout",
    "ChatOptions",
    "Checkpoint",
    "Claim",
    "Encode",
    "Encoded",
    "FrameGroup",
    "Graphs",
    "HubTokenizer",
    "ImageOptions",
    "ImagePlan",
    "InvalidRequest",
    "MergingTowerConfig",
    "Message",
    "PiecePlan",
    "Pixels",
    "Probe",
    "StartupError",
    "TextConfig",
    "ThinkingFormat",
    "Tokenizer",
    "ToolFormat",
    "VideoInfo",
    "VideoOptions",
    "VideoPlan",
    "VisionConfig",
    "hookimpl",
    "image_slot",
    "mrope_axes",
    "resize",
    "resize_frame",
    "video_slot",
]
