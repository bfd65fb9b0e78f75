"""The parts of `make gpu-check`, and what runs them. docs/gpu-check.md describes both."""
