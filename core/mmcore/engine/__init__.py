"""Requests, scheduling and cache bookkeeping. No tensors and no I/O."""
