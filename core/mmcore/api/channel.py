"""Messages between the front and its engine process, over a private socket pair."""

from __future__ import annotations

import pickle
import socket
import struct
from typing import Any

_HEADER = struct.Struct("<Q")


class Channel:
    """One thread may send while another receives. Both raise EOFError if the peer is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def send(self, message: Any) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        header = _HEADER.pack(len(body))
        try:
            for part in [header + body] if len(body) < 1 << 16 else [header, body]:
                self._socket.sendall(part)
        except OSError as error:
            raise EOFError from error

    def receive(self) -> Any:
        [size] = _HEADER.unpack(self._read(_HEADER.size))
        return pickle.loads(self._read(size))

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            try:
                count = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            except OSError as error:
                raise EOFError from error
            if not count:
                raise EOFError
            rest = rest[count:]
        return data
