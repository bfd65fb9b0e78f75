"""Where the cache lies on disk, and what is removed from it.

A file is written under another name and then renamed, and is never changed afterwards. So any
number of processes can share a folder without locks, and what one has mapped stays as it was.
"""

from __future__ import annotations

import errno
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from mmcore.log import logger
from mmcore.worker.weight_cache.keys import digest

VARIABLE = "MMCORE_CACHE_DIR"

_DAY = 24 * 3600
_UNUSED_SECONDS = 30 * _DAY
# Not at once, because a container that shares the cache may not see another's checkpoint.
_ORPHAN_SECONDS = _DAY
_SPARE_BYTES, _SPARE_SHARE = 2 << 30, 0.1  # the lesser of these is left free on the disk
_SOURCE = "source"  # a link to the checkpoint
_ENTRY_NAME = re.compile(r"[\w.-]*-[0-9a-f]{32}")


def cache_root() -> Path | None:
    """None if the cache is turned off, or the user has no home."""
    if chosen := os.environ.get(VARIABLE):
        return None if chosen.lower() == "off" else Path(os.path.expanduser(chosen)) / "weights"
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "mmcore", "weights")
    return None


class Entry:
    """The folder of one checkpoint in one `variant`, such as int4 for the second of two ranks.

    Its files' names start with `stamp`, which changes whenever they may be stale.
    """

    def __init__(
        self, root: Path, name: str, source: Path, variant: object, stamp: str, quiet: bool = False
    ) -> None:
        label = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")[-60:]
        self.folder = root / f"{label}-{digest(str(source), variant)}"
        self._source, self._stamp = source, stamp
        self._writable, self._quiet = True, quiet
        with suppress(OSError):
            os.utime(self.folder)  # the time of its last use
        self.remove(lambda file: not file.name.startswith(stamp))
        _remove_abandoned(root)

    def path(self, name: str) -> Path:
        return self.folder / f"{self._stamp}-{name}"

    def write(self, path: Path, parts: Iterable[bytes | memoryview], size: int) -> None:
        """After one failure it warns, unless it is quiet, and writes nothing more."""
        if not self._writable:
            return
        partial = path.with_suffix(f".{secrets.token_hex(8)}.partial")
        try:
            self._make_room(size)
            # Read-only, since writing over a file would change the weights of whoever maps it.
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444), "wb") as file:
                file.writelines(parts)
            with suppress(FileNotFoundError):  # a start that finished sooner has tidied it away
                partial.replace(path)
        except OSError as error:
            self._writable = False
            logger.log(
                logging.DEBUG if self._quiet else logging.WARNING,
                "The quantised weights cannot all be kept in %s (%s), so the next start will "
                "quantise them again. Set %s to another folder, or to off.",
                *(self.folder.parent, error.strerror, VARIABLE),
            )
        finally:
            with suppress(OSError):
                partial.unlink()

    def remove(self, unwanted: Callable[[Path], bool]) -> None:
        for file in _listed(self.folder):
            if file.name != _SOURCE and unwanted(file):
                with suppress(OSError):
                    file.unlink()

    def _make_room(self, size: int) -> None:
        if not self.folder.is_dir():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the checkpoint may be private
            with suppress(OSError):
                (self.folder / _SOURCE).symlink_to(self._source)
        disk = shutil.disk_usage(self.folder)
        if disk.free - size < min(_SPARE_BYTES, disk.total * _SPARE_SHARE):
            raise OSError(errno.ENOSPC, "the disk is nearly full")


def _remove_abandoned(root: Path) -> None:
    for folder in _listed(root):
        with suppress(OSError):
            link = folder / _SOURCE
            orphan = link.is_symlink() and not link.exists()
            kept_for = _ORPHAN_SECONDS if orphan else _UNUSED_SECONDS
            if (
                _ENTRY_NAME.fullmatch(folder.name)
                and time.time() - folder.stat().st_mtime > kept_for
            ):
                shutil.rmtree(folder)


def _listed(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []
