"""Keeps weights that were quantised as they loaded, so that the next start need not do it again."""
