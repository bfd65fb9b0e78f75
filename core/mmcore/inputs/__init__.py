"""Image bytes to pixels, messages to prompts, and tokens back to text."""
