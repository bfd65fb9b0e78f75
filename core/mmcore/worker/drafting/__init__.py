"""Speculative decoding: guesses a few tokens, so that one step can check them all."""
