"""Helpers that the core's and the plugins' tests share."""
