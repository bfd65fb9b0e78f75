"""Finds the plugin that claims a checkpoint, calls its hooks and checks what they return."""

from mmcore.family.family import Family
from mmcore.family.image_budget import SMALL_IMAGE
from mmcore.family.source import Source

__all__ = ["SMALL_IMAGE", "Family", "Source"]
