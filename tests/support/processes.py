"""Finds a server's engine processes, and checks that none is left."""

from contextlib import suppress

import psutil

from support.serving import wait_until


def engines_of(pid):
    """In order of starting, which within one replica is the order of rank."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if "mmcore.processes.engine_main" in child.cmdline() else []
    return sorted(found, key=lambda process: process.pid)


def marked_processes(mark):
    """Every living process whose environment has `mark` as a value, whoever its parent is now."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if mark in process.environ().values() else []
    return found


def assert_none_left(mark):
    wait_until(lambda: not marked_processes(mark), seconds=10)
