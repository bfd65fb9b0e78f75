"""SmolVLM for mmcore."""
