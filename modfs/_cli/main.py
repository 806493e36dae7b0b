"""Parses the command line, and turns any failure into one line and an exit code."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import modfs
from modfs._api.engine import Engine
from modfs._api.filesystem import FileSystem
from modfs._cli import changing, config, conformance, disk, doctor, looking, plugins
from modfs._cli.console import Console, complain, printable
from modfs._model import settings
from modfs._model.errors import PluginError

_DEFAULTS = {
    "json": False,
    "stats": False,
    "verbose": False,
    "progress": False,
    "option": [],
    "disk_cache": None,
}
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def _add_common(parser: argparse.ArgumentParser, *, with_json: bool = True) -> None:
    # With no defaults of their own, these work before and after the command's name.
    group = parser.add_argument_group("common options", argument_default=argparse.SUPPRESS)
    if with_json:
        group.add_argument("--json", action="store_true", help="print one JSON object a line")
    group.add_argument("--stats", action="store_true", help="print the request and cache counts to stderr")
    group.add_argument("--progress", action="store_true", help="show a transfer's progress in a log too")
    group.add_argument("-v", "--verbose", action="store_true", help="log each request to stderr")
    group.add_argument(
        "-o",
        "--option",
        action="append",
        metavar="SCHEME.NAME=VALUE",
        help="a plugin's option, as in s3.anonymous=true",
    )
    group.add_argument("--disk-cache", metavar="FOLDER", help="in place of MODFS_DISK_CACHE")


def _command(
    commands: Any, name: str, run: Callable[[Console], int | None] | None, about: str, *flags: tuple[str, ...]
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=about, description=about)
    parser.set_defaults(run=run)
    for *names, text in flags:
        parser.add_argument(*names, action="store_true", help=text)
    _add_common(parser, with_json=name != "conformance")
    return parser


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name, value


def _add_file_commands(commands: Any) -> None:
    recursive = ("-r", "-R", "--recursive", "include all that is in a directory")
    no_clobber = ("-n", "--no-clobber", "fail instead of replacing a file")
    cat = _command(commands, "cat", looking.cat, "write files' stored bytes to standard output")
    cat.add_argument(
        "--start", type=int, default=0, help="the first byte; a negative one counts from the end"
    )
    cat.add_argument("--length", type=int, help="how many bytes at most")
    long = ("-l", "--long", "show sizes and times")
    ls = _command(
        commands,
        "ls",
        looking.ls,
        "list directories, or what a quoted pattern matches",
        long,
        recursive,
        ("--versions", "show each file's versions, newest first"),
    )
    ls.add_argument("urls", nargs="*", metavar="URL")
    stat = _command(commands, "stat", looking.stat, "describe files or directories")
    du = _command(
        commands,
        "du",
        looking.du,
        "add up sizes, in bytes",
        ("-H", "--human-readable", "use KiB, MiB and so on"),
    )
    cp = _command(commands, "cp", changing.cp, "copy between any schemes; - is a pipe", recursive, no_clobber)
    mv = _command(commands, "mv", changing.mv, "move files or directories between any schemes", no_clobber)
    rm = _command(
        commands, "rm", changing.rm, "delete files", recursive, ("-f", "--force", "ignore what is missing")
    )
    mkdir = _command(
        commands,
        "mkdir",
        changing.mkdir,
        "make directories",
        ("-p", "--parents", "make parents too, and accept one that exists"),
    )
    sync = _command(
        commands, "sync", changing.sync, "copy what is missing or changed from one directory into another",
        ("--dry-run", "only say what would be done"),
        ("--delete", "also delete what the source lacks"),
        ("--checksum", "where a store has no checksums, compare the bytes and never go by times"),
    )  # fmt: skip
    sign = _command(commands, "sign", looking.sign, "make web addresses that need no credentials for a while")
    sign.add_argument("--method", type=str.upper, choices=("GET", "PUT"), default="GET")
    sign.add_argument("--expires", type=int, default=3600, metavar="SECONDS", help="an hour by default")
    for parser in (cat, stat, cp):
        parser.add_argument("--version-id", metavar="ID", help="an old version, as ls --versions names it")
    for parser in (cat, stat, du, rm, mkdir, sign):
        parser.add_argument("urls", nargs="+", metavar="URL")
    for parser in (cp, mv):
        parser.add_argument("sources", nargs="+", metavar="SOURCE")
    for flag, verb in (("--include", "take only"), ("--exclude", "leave alone")):
        sync.add_argument(
            flag, action="append", default=[], metavar="PATTERN", help=f"{verb} the names that match"
        )
    sync.add_argument("source", metavar="SOURCE")
    for parser in (cp, mv, sync):
        parser.add_argument("target", metavar="TARGET")
    for parser in (cp, sync):
        for flag, about in (
            ("--property", "such as storage_class or kms_key"),
            ("--metadata", "replaces the source's"),
        ):
            parser.add_argument(
                flag, type=_pair, action="append", default=[], metavar="NAME=VALUE", help=about
            )
        parser.add_argument("--content-type", metavar="TYPE")
        parser.add_argument(
            "--guess-type", action="store_true", help="give a file with no content type one by its name"
        )
        parser.add_argument(
            "--dask", metavar="ADDRESS", help="copy a tree on the workers of this Dask scheduler"
        )


def _add_tool_commands(commands: Any) -> None:
    _command(commands, "config", config.run, "show each setting and option in force, and its source")
    _command(commands, "doctor", doctor.run, "find out why a URL fails or is slow").add_argument(
        "url", metavar="URL"
    )
    _command(commands, "schemes", plugins.schemes, "show each scheme, its origin and its ops")
    new = _command(commands, "new-plugin", plugins.new_plugin, "write a plugin package to start from")
    new.add_argument("name", metavar="NAME", help="the scheme")
    new.add_argument("folder", nargs="?", metavar="FOLDER", help="where to write it (default: modfs-NAME)")
    suite = _command(
        commands,
        "conformance",
        conformance.run,
        "run the conformance suite in fresh folders under a URL",
        ("-x", "--exit-first", "stop at the first failure"),
        ("--traceback", "print where each failure arose"),
    )
    suite.add_argument("url", metavar="URL")
    suite.add_argument("--accept", metavar="FILE", help="known failures, one 'CASE: REASON' a line")
    suite.add_argument("--json", dest="report", metavar="FILE", help="write the report there")
    suite.add_argument(
        "--seed-url", metavar="URL", help="for a read-only scheme: a writable place that it serves"
    )
    suite.add_argument(
        "-k", dest="only", default="", metavar="TEXT", help="run only the cases with this in their name"
    )
    actions = _command(commands, "cache", None, "manage the disk cache").add_subparsers(
        required=True, metavar="ACTION"
    )
    _command(actions, "info", disk.info, "show what it holds")
    _command(actions, "warm", disk.warm, "fetch files or directories into it").add_argument(
        "urls", nargs="+", metavar="URL"
    )
    _command(actions, "clear", disk.clear, "delete its entries")


def _parser() -> argparse.ArgumentParser:
    epilog = "A URL is gs://, s3://, az://, http(s)://, any fsspec protocol or a path."
    parser = argparse.ArgumentParser(prog="modfs", description="Files at any URL.", epilog=epilog)
    parser.add_argument("--version", action="version", version=f"modfs {modfs.__version__}")
    _add_common(parser)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_file_commands(commands)
    _add_tool_commands(commands)
    return parser


def _options(texts: Sequence[str]) -> dict[str, dict[str, Any]]:
    options: dict[str, dict[str, Any]] = {}
    for text in texts:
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
    args = argparse.Namespace(**{**_DEFAULTS, **vars(_parser().parse_args(argv))})
    if args.verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("modfs").setLevel(logging.DEBUG)
    warnings.formatwarning = lambda message, *_, **__: printable(f"modfs: warning: {message}") + "\n"
    filesystem = None
    try:
        in_force = settings.for_call(
            settings.load(None), _options(args.option), {"disk_cache": args.disk_cache}
        )
        filesystem = FileSystem._over(Engine(in_force))
        filesystem._engine.check_options()
        code = args.run(Console(args, filesystem))
        sys.stdout.flush()
        return code or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (OSError, ValueError, PluginError, ImportError) as error:
        if isinstance(error, BrokenPipeError) and error.filename in (None, "/dev/stdout"):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
            return _PIPE_CLOSED
        complain(error)
        return 1
    finally:
        if args.stats and filesystem:
            counts = filesystem.stats()
            print(
                json.dumps(counts) if args.json else " ".join(f"{k}={v}" for k, v in counts.items()),
                file=sys.stderr,
            )
