"""Pixtral for mmcore."""
