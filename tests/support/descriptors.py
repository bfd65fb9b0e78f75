"""Counts a process's shared pixels, and makes its descriptors scarce."""

import os
import resource
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

needs_memfd = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="memfd is Linux's")


def shared_pixels(pid="self"):
    """How many descriptors and mappings of shared pixels it holds."""
    names = Path(f"/proc/{pid}/maps").read_text().splitlines()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            names.append(os.readlink(link))
    return sum("memfd:mmcore-pixels" in name for name in names)


@contextmanager
def descriptor_limit(times_used):
    """Limits this process to a multiple of its lowest free descriptor."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest := os.open(os.devnull, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest * times_used, before[1]))
    try:
        yield lowest * times_used
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
