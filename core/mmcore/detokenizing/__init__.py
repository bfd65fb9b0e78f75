"""Turns output tokens into text and tool calls."""
