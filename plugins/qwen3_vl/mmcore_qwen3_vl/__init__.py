"""Qwen3-VL for mmcore."""
