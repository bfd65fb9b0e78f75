"""Runs the CUDA path without a GPU. See docs/gpu-rehearsal.md."""
