"""The HTTP client that plugins share, as an awaited class and a blocking one. It never retries a request."""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
import time
from collections.abc import AsyncIterator, Container, Mapping
from typing import IO

from modfs._model.errors import UnreachableError, malformed
from modfs._model.ops import Context, Download, ReadRequest
from modfs._model.tuning import TUNING
from modfs._runtime import ranged, tasks, transport
from modfs._runtime.curl import Prepared
from modfs._runtime.ranged import Describe
from modfs._runtime.replies import Request, Response
from modfs._runtime.routes import UNSENDABLE, Origin, Route, find_route, split_url

_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_log = logging.getLogger("modfs")


@functools.lru_cache(maxsize=64)
def _are_header_names(*names: str) -> bool:
    return all(map(_HEADER_NAME.fullmatch, names))


class _Client:
    def __init__(
        self,
        context: Context,
        *,
        ca_bundle: str | None = None,
        certificate: tuple[bytes, bytes] | None = None,
        use_proxy: bool = True,
    ) -> None:
        """``ca_bundle`` adds to the trusted CAs.

        ``certificate`` holds the client's certificate and its key, both in PEM.
        """
        self._certificate = certificate
        self.context, self._ca_bundle, self._use_proxy = context, ca_bundle, use_proxy
        self._routes: dict[Origin, Route] = {}
        self._answered: set[Origin] = set()

    def error(self, request: Request, response: Response) -> OSError:
        """Returns the error for a refused request. It leaves out the body, which may quote a secret."""
        return response.error()

    def close(self) -> None:
        """Closes the idle connections. A later request makes new ones."""
        routes, self._routes = set(self._routes.copy().values()), {}
        if routes:
            tasks.do(transport.close_idle, routes)

    def _unless_refused(self, request: Request, response: Response, accept: Container[int]) -> Response:
        if response.status >= 300 and response.status not in accept:
            raise self.error(request, response)
        return response

    async def _transmit(self, request: Request) -> Response:
        """Sends the request once, as it is, and returns a reply of any status."""
        (origin, target), headers = split_url(request.url), request.headers
        # In libcurl's notation, "name;" is a header with an empty value.
        text = "".join([f"{name}: {value}\n" if value else f"{name};\n" for name, value in headers.items()])
        lines = text.encode().splitlines()
        is_sendable = len(lines) == len(headers) and "\r" not in text and "\0" not in text
        if not (is_sendable and _are_header_names(*headers)) or UNSENDABLE.search(target):
            raise ValueError("a URL or a header holds a line break, or another character that HTTP forbids")
        if request.method not in ("GET", "HEAD"):
            # Without this, libcurl would spend a round trip on asking whether to send the body.
            lines.append(b"Expect:")
        if (route := self._routes.get(origin)) is None:
            if len(self._routes) >= TUNING.channels:  # A crawler may visit any number of hosts.
                self._routes, self._answered = {}, set()
            route = find_route(origin, self._ca_bundle, self._use_proxy)
            route = self._routes[origin] = route._replace(certificate=self._certificate)
        url = f"{'https' if origin.is_tls else 'http'}://{origin.authority}{target}"
        (sink, limit), timeout, began = (
            _receiver(request),
            request.timeout or self.context.timeout,
            time.monotonic(),
        )
        prepared = Prepared(request.method, url, lines, request.body, sink, limit, timeout)
        outcome, failure = await transport.send(route, prepared)
        status, body = outcome.status if outcome.status >= 200 else 0, outcome.body
        self.context.record_request(
            f"{request.method} {headers.get('Range', '-')} {status or 'no reply'} {url}"
            f" {(time.monotonic() - began) * 1000:.0f} ms"
            if _log.isEnabledFor(logging.DEBUG)
            else request.method
        )
        if status:
            self._answered.add(origin)
        # A body that was cut short is still of use in two cases. An error's status speaks for itself, and a
        # read can resume after the bytes that did arrive.
        if failure and (not status or (status < 300 and request._read is None)):
            if isinstance(failure, UnreachableError):
                raise UnreachableError(*failure.args, has_answered=origin in self._answered)
            raise failure
        if not status:
            raise malformed("something other than HTTP")
        if status >= 300 and isinstance(sink, memoryview):
            body = bytes(sink[: min(outcome.size, TUNING.error_bytes)])
        return Response(status, outcome.headers, body, outcome.size, failure, outcome.waited, outcome.head)


def _receiver(request: Request) -> tuple[memoryview | IO[bytes] | None, int]:
    """Returns where a reply's body is to go, and how many bytes it may have."""
    if (read := request._read) is None:
        return None, TUNING.document_bytes
    if request._file is not None:
        request._file.seek(0)
        request._file.truncate()
        return request._file, TUNING.spool_bytes
    # The text of an error would arrive in the same buffer, so a short buffer cannot be used.
    if read.into is not None and read.length >= TUNING.error_bytes:
        return read.into, read.length
    return None, max(read.length, TUNING.unranged_bytes)


class AsyncClient(_Client):
    """The client for ops that are ``async def``. It has the methods of ``Client``, as coroutines."""

    __module__ = "modfs.plugin.http"

    exchange = _Client._transmit

    async def send(self, request: Request, accept: Container[int] = ()) -> Response:
        """Raises for any status other than a success or those in ``accept``."""
        return self._unless_refused(request, await self.exchange(request), accept)

    def read(
        self, url: str, request: ReadRequest, describe: Describe, headers: Mapping[str, str] | None = None
    ) -> tasks.Coro[Download]:
        """Implements a plugin's ``read`` op."""
        return ranged.read(self.send, url, request, describe, headers or {})


class Client(_Client):
    """A store's client overrides ``exchange`` to sign its requests, and ``error`` to explain refusals."""

    __module__ = "modfs.plugin.http"

    def exchange(self, request: Request) -> Response:
        """Sends the request once, as it is, and returns a reply of any status."""
        return tasks.wait(tasks.call(self._transmit, request))

    def send(self, request: Request, *, accept: Container[int] = ()) -> Response:
        """Raises for any status other than a success or those in ``accept``."""
        return self._unless_refused(request, self.exchange(request), accept)

    def read(
        self, url: str, request: ReadRequest, describe: Describe, headers: Mapping[str, str] | None = None
    ) -> Download:
        """Implements a plugin's ``read`` op.

        ``describe`` makes the file's Info from a reply and the file's size.
        """

        async def send(request: Request, accept: Container[int]) -> Response:
            return self.send(request, accept=accept)

        download = tasks.wait(ranged.read(send, url, request, describe, headers or {}))
        if isinstance(download.body, AsyncIterator):
            return dataclasses.replace(download, body=tasks.iterate(download.body))
        return download
