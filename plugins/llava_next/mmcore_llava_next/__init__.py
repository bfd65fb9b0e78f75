"""LLaVA-NeXT for mmcore."""
