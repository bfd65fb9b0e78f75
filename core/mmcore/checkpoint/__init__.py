"""Finds and reads a model's files."""
