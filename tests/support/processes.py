"""Finds a server's engine processes, and checks that none is left."""

from contextlib import suppress

import psutil

from support.serving import wait_until


def engines_among(processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process] if "mmcore.processes.engine_main" in process.cmdline() else []
    return found


def engines_of(pid):
    """In order of starting, which within one replica is the order of rank."""
    children = psutil.Process(pid).children(recursive=True)
    return sorted(engines_among(children), key=lambda process: process.pid)


def marked_processes(mark):
    """Every living process whose environment has `mark` as a value, whoever its parent is now."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if mark in process.environ().values() else []
    return found


def assert_none_left(mark):
    wait_until(lambda: not marked_processes(mark), seconds=10)
