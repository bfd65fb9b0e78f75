"""Reads checkpoints that were published with quantised weights. Only `config` needs no torch."""
