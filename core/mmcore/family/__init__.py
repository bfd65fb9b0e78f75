"""Finds the plugin that claims a checkpoint, calls its hooks and checks what they return."""

from mmcore.family.hooks import SMALL_IMAGE, Family, Source

__all__ = ["SMALL_IMAGE", "Family", "Source"]
