"""The heron family for mmcore."""
