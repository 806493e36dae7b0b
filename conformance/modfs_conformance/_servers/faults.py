"""Things that go wrong with a request, for ``LoopbackServer.inject``."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterator

from modfs_conformance._servers.base import Fault, Handle, Reply, Request


def status(code: int, body: bytes = b"", **headers: str) -> Fault:
    """Replies with this status without handling the request. Underscores in header names become hyphens."""
    return lambda request, handle: Reply(code, {k.replace("_", "-"): v for k, v in headers.items()}, body)


def reset(request: Request, handle: Handle) -> Reply:
    return Reply(0)


def lose_reply(request: Request, handle: Handle) -> Reply:
    handle(request)
    return Reply(0)


def cut(request: Request, handle: Handle) -> Reply:
    reply = handle(request)
    return dataclasses.replace(reply, pieces=[reply.body[: len(reply.body) // 2]])


def stall(until: threading.Event, entered: threading.Event | None = None) -> Fault:
    """Sends half of the body, and then nothing."""

    def pieces(body: bytes | memoryview) -> Iterator[bytes | memoryview]:
        yield body[: len(body) // 2]
        if entered:
            entered.set()
        until.wait(120)

    def fault(request: Request, handle: Handle) -> Reply:
        reply = handle(request)
        return dataclasses.replace(reply, pieces=pieces(reply.body))

    return fault


def drip(size: int, pause: float, until: threading.Event) -> Fault:
    def pieces(body: bytes | memoryview) -> Iterator[bytes | memoryview]:
        for at in range(0, len(body), size):
            if at and until.wait(pause):
                return
            yield body[at : at + size]

    def fault(request: Request, handle: Handle) -> Reply:
        reply = handle(request)
        return dataclasses.replace(
            reply, headers={**reply.headers, "Connection": "close"}, pieces=pieces(reply.body)
        )

    return fault


def with_headers(**changes: str | None) -> Fault:
    """Changes the reply's headers. None removes one."""

    def fault(request: Request, handle: Handle) -> Reply:
        reply = handle(request)
        headers: dict[str, str | None] = {name.lower(): value for name, value in reply.headers.items()}
        headers.update((name.replace("_", "-").lower(), value) for name, value in changes.items())
        return dataclasses.replace(reply, headers={k: v for k, v in headers.items() if v is not None})

    return fault


def ignore_range(request: Request, handle: Handle) -> Reply:
    return handle(
        dataclasses.replace(request, headers={k: v for k, v in request.headers.items() if k != "range"})
    )


def flip_bit(request: Request, handle: Handle) -> Reply:
    """Damages the reply's body, as a bad link or proxy would."""
    reply = handle(request)
    return dataclasses.replace(reply, body=_flipped(reply.body))


def flip_sent_bit(request: Request, handle: Handle) -> Reply:
    return handle(dataclasses.replace(request, body=_flipped(request.body)))


def _flipped(body: bytes | memoryview) -> bytes:
    data = bytearray(body)
    if data:
        data[len(data) // 2] ^= 1
    return bytes(data)


def range_as_200(request: Request, handle: Handle) -> Reply:
    reply = handle(request)
    return dataclasses.replace(reply, status=200) if reply.status == 206 else reply
