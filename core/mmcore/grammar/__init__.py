"""Structured output and tool calls: what a request asks for, as a grammar, and its token masks."""
