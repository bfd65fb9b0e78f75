"""Finds damage in MKV and WebM files, which FFmpeg passes over without an error."""

from __future__ import annotations

from mmcore.inputs.video.base import Damaged, FileBytes

SIGNATURE = b"\x1a\x45\xdf\xa3"

_SEGMENT, _CLUSTER, _CUES = 0x18538067, 0x1F43B675, 0x1C53BB6B
_IN_A_CLUSTER = (0xE7, 0xA7, 0xAB, 0xA3, 0xA0, 0xBF, 0xEC, 0x5854)
_BESIDE_CLUSTERS = (_CUES, 0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1043A770, 0x1254C367, 0x1941A469)


def stated_size(data: FileBytes) -> int:
    """The bytes that the file should have. A live recording does not say."""
    _, start, size = _element(data, 0)
    kind, start, size = _element(data, start + (size or 0))
    return start + size if kind == _SEGMENT and size else 0


def walk(data: FileBytes, offset: int, end: int) -> int:
    """Checks that clusters and their elements follow one another, and returns where it stopped."""
    end = min(end, stated_size(data) or end)
    while offset < end:
        kind, offset, size = _element(data, offset)
        if kind != _CLUSTER and offset < len(data):  # a live recording may stop anywhere
            if size is None or kind not in _IN_A_CLUSTER + _BESIDE_CLUSTERS:
                raise Damaged("some of its frames are lost")
            offset += size
    return offset


def _element(data: FileBytes, offset: int) -> tuple[int, int, int | None]:
    """Its id, where its content starts, and the content's size if that is stated."""
    kind, offset, _ = _variable_integer(data, offset)
    marked, offset, marker = _variable_integer(data, offset)
    return kind, offset, marked - marker if marker <= marked < 2 * marker - 1 else None


def _variable_integer(data: FileBytes, offset: int) -> tuple[int, int, int]:
    """Its value, its end, and the bit of the value that marks its length."""
    length = 9 - int.from_bytes(data[offset : offset + 1], "big").bit_length()
    return int.from_bytes(data[offset : offset + length], "big"), offset + length, 1 << 7 * length
