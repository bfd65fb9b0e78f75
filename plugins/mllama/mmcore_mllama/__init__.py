"""Llama 3.2 Vision (Mllama) for mmcore."""
