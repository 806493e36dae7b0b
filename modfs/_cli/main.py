"""Runs one command, and turns an expected error into an exit code and one line for each failure."""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import logging
import math
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from modfs._api.engine import Engine
from modfs._api.filesystem import FileSystem
from modfs._cli import arguments
from modfs._cli.console import Console, complain, printable
from modfs._model import settings, urls
from modfs._model.errors import PluginError
from modfs._model.tuning import TUNING
from modfs._runtime import tasks
from modfs._runtime.logs import relay

_KILLED_BY = 128  # A shell adds this to the number of the signal that has ended a command.


class _Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP raises this, with the number of the signal as its argument."""


@contextlib.contextmanager
def _terminating_as_ctrl_c() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP unwind the command, so that it aborts its uploads."""

    def terminate(number: int, frame: object) -> None:
        raise _Terminated(number)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            # Only a default handler is replaced, so that a signal that nohup has set to be ignored stays
            # ignored.
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(number) == signal.SIG_DFL
            ):
                signal.signal(number, terminate)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _options(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    options: dict[str, dict[str, Any]] = {}
    for name, given in (("profile", args.profile), ("endpoint", args.endpoint_url)):
        if given == "":  # An unset variable must not send the command to the default account.
            raise ValueError(f"the {name} is empty")
        if given is not None:
            options.setdefault("s3", {})[name] = given
    for prefix in args.immutable:
        scheme, path = urls.split(prefix)
        # With an unset variable, "s3://$BUCKET" must not come to mean all buckets.
        if not (scheme and path) or "*" in path or "//" in f"/{path}"[scheme == urls.LOCAL_SCHEME :]:
            raise ValueError(f"--immutable takes the URL of a folder, as in s3://data/train, not {prefix!r}")
        settings.check_prefix(prefix)
        options[prefix] = {"metadata_ttl": math.inf}
    for text in args.option:
        key, equals, raw = text.partition("=")
        scheme, _, name = key.rpartition(".")
        if not (equals and scheme and name):
            raise ValueError("an option is written SCHEME.NAME=VALUE")
        value: Any = {"true": True, "false": False}.get(raw.lower(), raw)
        with contextlib.suppress(ValueError):
            value = json.loads(raw)
        options.setdefault(scheme, {})[name] = value
    return options


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(argv)
    if args.verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("modfs").setLevel(logging.DEBUG)
    warnings.formatwarning = lambda message, *_, **__: printable(f"modfs: warning: {message}") + "\n"
    if args.quiet:
        warnings.simplefilter("ignore")
    filesystem = None
    try:
        in_force = settings.for_call(settings.load(None), _options(args), {"disk_cache": args.disk_cache})
        filesystem = FileSystem._over(Engine(in_force))
        filesystem._engine.check_options()
        for prefix in args.immutable:
            filesystem._engine.registry.require(urls.split(prefix)[0])
        with _terminating_as_ctrl_c():
            code = args.run(Console(args, filesystem))
        sys.stdout.flush()
        return code or 0
    except KeyboardInterrupt as interruption:
        tasks.wait_until_idle(TUNING.exit_seconds)
        return _KILLED_BY + int(
            interruption.args[0] if isinstance(interruption, _Terminated) else signal.SIGINT
        )
    except (OSError, ValueError, PluginError, ImportError) as error:
        if isinstance(error, BrokenPipeError) and error.filename in (None, "/dev/stdout"):
            # Python flushes stdout at exit, which would report the broken pipe again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _KILLED_BY + signal.SIGPIPE
        complain(error)
        return 1
    finally:
        relay.flush()
        if args.stats and filesystem:
            counts = filesystem.stats()
            print(
                json.dumps(counts) if args.json else " ".join(f"{k}={v}" for k, v in counts.items()),
                file=sys.stderr,
            )


def as_program() -> int:
    """Runs the command as the whole of this process, which exits next."""
    code = main()
    # Python's last collections would take a tenth of a short command's time. One that has succeeded has
    # closed its files, so they would only free memory. The exit hooks still run.
    if code == 0:
        gc.freeze()
    return code
