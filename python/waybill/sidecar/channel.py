"""A sidecar's end of its socket. `src/base/sidecar.h` is the server's.

A frame is two little-endian uint64 sizes, a JSON object of the first size, and bytes of the second.
Each request gets one reply. A request names its handler in `call`; a reply that has `error` failed.
"""

import json
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_SOCKET_FD = 3
_SIZES = struct.Struct("<QQ")
_SECONDS_TO_CLEAN_UP = 10


class Frame(NamedTuple):
    fields: Mapping[str, Any]
    payload: bytes | bytearray = b""


Handler = Callable[[Frame], Frame | None]


class SidecarError(Exception):
    """A failure whose message is ready for the user."""


def serve(handlers: Mapping[str, Handler]) -> None:
    """Answers requests, one at a time, until the server hangs up or dies.

    The process then has a few seconds to clean up, however stuck it is.
    """
    os.set_inheritable(_SOCKET_FD, False)
    connection = socket.socket(fileno=os.dup(_SOCKET_FD))
    threading.Thread(target=_exit_after_hang_up, daemon=True).start()
    try:
        while True:
            _send(connection, _answer(handlers, _receive(connection)))
    except ConnectionError:
        connection.close()


def _answer(handlers: Mapping[str, Handler], request: Frame) -> Frame:
    try:
        return handlers[request.fields["call"]](request) or Frame({})
    except SidecarError as error:
        return Frame({"error": str(error)})
    except Exception as error:
        return Frame({"error": f"{type(error).__name__}: {error}"})


def _receive(connection: socket.socket) -> Frame:
    json_size, payload_size = _SIZES.unpack(_read(connection, _SIZES.size))
    return Frame(json.loads(_read(connection, json_size)), _read(connection, payload_size))


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        received = connection.recv_into(rest)
        if received == 0:
            raise ConnectionResetError
        rest = rest[received:]
    return data


def _send(connection: socket.socket, frame: Frame) -> None:
    text = json.dumps(dict(frame.fields), ensure_ascii=False).encode(errors="replace")
    connection.sendall(_SIZES.pack(len(text), len(frame.payload)) + text)
    connection.sendall(frame.payload)


def _exit_after_hang_up() -> None:
    poller = select.poll()
    poller.register(_SOCKET_FD, select.POLLRDHUP)
    poller.poll()
    time.sleep(_SECONDS_TO_CLEAN_UP)
    os._exit(1)
