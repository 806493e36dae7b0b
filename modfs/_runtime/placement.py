"""How the core has the HTTP client receive a range in its final place, past the plugin between them."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from modfs._model.ops import Buffer, ReadRequest


class Destination(NamedTuple):
    """It counts only for this very request, so a plugin that makes one of its own gets a copy."""

    request: ReadRequest
    memory: memoryview | None = None
    least_rate: float = 0.0  # in bytes a second, below which the body is given up
    tail: int = 0  # so many of the file's last bytes are wanted, in place of the request's own


destination: ContextVar[Destination | None] = ContextVar("destination", default=None)


class Received:
    """A body that has come already, or the part of it before a failure. A view lies in the destination."""

    __slots__ = ("data", "failure", "waited")

    def __init__(self, data: Buffer, failure: OSError | None, waited: float) -> None:
        self.data, self.failure, self.waited = data, failure, waited

    def __iter__(self) -> Iterator[Buffer]:
        if self.data:
            yield self.data
        if self.failure:
            raise self.failure
