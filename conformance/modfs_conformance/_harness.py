"""The tools for writing a case: the ``case`` decorator, and the checks.

The checks ``same``, ``holds`` and ``raises`` raise a ViolationError that says what was expected and what was
found, so that a failure can be understood without pytest.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import random
import threading
from collections.abc import AsyncIterable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from modfs._runtime import tasks
from modfs.plugin import Download, Plugin

if TYPE_CHECKING:
    from modfs_conformance._scene import Scene

_Result = TypeVar("_Result")
_NOISE_PERIOD = 1_000_003
KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Target:
    """Where the suite runs. Each case works in a fresh random folder under ``url``, and removes it.

    ``plugin`` supplies a plugin that is not installed, and ``options`` go to it. A read-only scheme
    needs ``seed(name, data)``, which makes ``url/name`` hold the data, or ``seed_url``, a writable
    place whose files appear under ``url``. ``settings`` are more arguments for the FileSystem.
    ``known_failures`` maps a case's name, or a pattern with ``*``, to the reason for accepting its failure.
    """

    url: str
    _: KW_ONLY
    plugin: Plugin | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    seed: Callable[[str, bytes], object] | None = None
    seed_url: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    known_failures: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    name: str
    rule: str
    needs: tuple[str, ...]
    run: Callable[[Scene], None]
    once: bool = False  # If true, the case runs in one cache mode only, as it is slow or bypasses caches.


CASES: list[Case] = []


def _with(function: Callable[..., None], value: object, scene: Scene) -> None:
    function(scene, value)


def case(
    *needs: str, each: Mapping[str, Any] | None = None, once: bool = False
) -> Callable[[Callable[..., None]], None]:
    """Declares a case, or one case for each value in ``each``.

    The function's docstring is the rule that a report shows. ``needs`` names the ops and traits without
    which the case is skipped. It may also name "flat", for a store with no real directories, and "history",
    for the op ``versions``.
    """

    def declare(function: Callable[..., None]) -> None:
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        rule = " ".join((function.__doc__ or "").split())
        if each is None:
            CASES.append(Case(name, rule, needs, function, once))
        for label, value in (each or {}).items():
            CASES.append(
                Case(f"{name}.{label}", rule, needs, functools.partial(_with, function, value), once)
            )

    return declare


class ViolationError(AssertionError):
    pass


class HungError(ViolationError):
    """The plugin no longer answers, so nothing more can be asked of it."""


class SkipError(Exception):
    """Skips a case. The reason should be something that the plugin itself declares or declines.

    A few cases also skip when they cannot make their check, for example because connections do not share a
    store, or tracemalloc is in use.
    """


def _brief(value: object) -> str:
    text = repr(value[:80] if isinstance(value, bytes) else value)
    size = f" ({len(value)} in all)" if isinstance(value, bytes | list) and len(value) > 20 else ""
    return (text if len(text) <= 300 else text[:300] + "...") + size


def same(actual: object, expected: object, what: str) -> None:
    if actual == expected:
        return
    if isinstance(actual, bytes | list) and isinstance(expected, bytes | list) and len(expected) > 20:
        pairs = enumerate(zip(actual, expected, strict=False))
        at = next((at for at, (a, b) in pairs if a != b), min(len(actual), len(expected)))
        what = f"{what}, from index {at} (the length is {len(actual)}, and should be {len(expected)})"
        actual, expected = actual[at : at + 10], expected[at : at + 10]
    raise ViolationError(f"{what}: expected {_brief(expected)}, got {_brief(actual)}")


def holds(condition: object, expected: str, actual: object) -> None:
    if not condition:
        raise ViolationError(f"expected {expected}, got {_brief(actual)}")


@contextlib.contextmanager
def raises(
    kind: type[BaseException] | tuple[type[BaseException], ...], what: str, code: int | None = None
) -> Iterator[None]:
    kinds = kind if isinstance(kind, tuple) else (kind,)
    expected = " or ".join(k.__name__ for k in kinds) + (f" {errno.errorcode[code]}" if code else "")
    try:
        yield
    except (ViolationError, SkipError):
        raise
    except Exception as error:
        if not isinstance(error, kinds) or (code and getattr(error, "errno", None) != code):
            raise ViolationError(
                f"{what}: expected {expected}, got {type(error).__name__}: {error}"
            ) from error
    else:
        raise ViolationError(f"{what}: expected {expected}, got no error")


def noise(size: int, seed: int = 0) -> bytes:
    """Returns pseudo-random bytes that depend only on the arguments, so a case can compute them again."""
    # Random bytes are slow to make, so they repeat, but with a period that no block or part lines up with.
    period = random.Random(f"{size}-{seed}").randbytes(min(size, _NOISE_PERIOD))
    return b"".join([period] * (size // _NOISE_PERIOD) + [period[: size % _NOISE_PERIOD]])


def race(count: int, action: Callable[[int], _Result]) -> list[_Result | OSError]:
    """Runs the action on threads that start together, and returns each one's result or OSError."""
    barrier = threading.Barrier(count)

    def run(index: int) -> _Result | OSError:
        barrier.wait()
        try:
            return action(index)
        except OSError as error:
            return error

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


async def _joined(body: AsyncIterable[bytes | bytearray | memoryview]) -> bytes:
    return b"".join([bytes(piece) async for piece in body])


def body_of(download: Download) -> bytes:
    body = download.body
    if isinstance(body, AsyncIterable):
        return tasks.wait(tasks.call(_joined, body))
    return bytes(body) if isinstance(body, bytes | bytearray | memoryview) else b"".join(map(bytes, body))
