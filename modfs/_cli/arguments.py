"""Declares the commands and their flags."""

from __future__ import annotations

import argparse
import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from typing import Any

import modfs
from modfs._cli import cache, changes, config, conformance, doctor, ls, plugins, run
from modfs._cli.console import Console

# Code that several commands share reads these flags, so they need a value even for a command that lacks them.
_DEFAULTS = {
    "json": False, "stats": False, "verbose": False, "progress": False, "disk_cache": None,
    "dry_run": False, "version_id": None, "dask": None, "quiet": False, "profile": None, "endpoint_url": None,
    "immutable": (),
}  # fmt: skip
# A subparser's list would replace its parent's. So each parser collects -o under this prefix and its own
# name, such as "modfs" or "modfs cp". Those names sort in the order of the command line.
_OPTIONS_OF = "options of "


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    words = list(sys.argv[1:] if argv is None else argv)
    known, unknown = make_parser().parse_known_args(words)
    if hasattr(known, "exclude"):
        _refuse_expanded_filter(words)
    given = vars(make_parser().parse_args(words) if unknown else known)
    options = [text for name in sorted(given) if name.startswith(_OPTIONS_OF) for text in given[name]]
    return argparse.Namespace(**{**_DEFAULTS, **given, "option": options})


def _refuse_expanded_filter(words: list[str]) -> None:
    """Exits if a shell seems to have expanded a filter, whose other matches would then be taken as sources.

    A shell gives the names of one folder in order. Two folders in order are common as a filter and a source,
    as in ``--exclude build src``, so those count only if their names begin or end alike.
    """
    for flag, first, second in zip(words, words[1:], words[2:], strict=False):
        is_filter = len(flag) > 3 and ("--exclude".startswith(flag) or "--include".startswith(flag))
        if not (is_filter and os.path.lexists(first) and os.path.lexists(second)):
            continue
        one, other = (os.path.basename(name.rstrip("/")) for name in (first, second))
        are_alike = one[:2] == other[:2] or one[-2:] == other[-2:]
        are_files = not (os.path.isdir(first) or os.path.isdir(second))
        is_in_order = first < second or first.casefold().lstrip("._") < second.casefold().lstrip("._")
        if is_in_order and (are_alike or are_files) and first.count("/") == second.count("/"):
            sys.exit(
                f"modfs: the shell seems to have expanded a pattern into {flag} {first!r} {second!r}. Quote "
                f"a pattern, as in {flag} '*.csv', or write {flag}={first} if that one name is meant"
            )


def make_parser() -> ArgumentParser:
    epilog = "A URL is gs://, s3://, az://, http(s)://, a remote, any fsspec protocol or a path."
    # With abbreviations, an argument of the job in `modfs run job --p 1` would be refused as ambiguous.
    parser = ArgumentParser(prog="modfs", description="Files at any URL.", epilog=epilog, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"modfs {modfs.__version__}")
    _add_common(parser)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add in (_add_reading, _add_copying, _add_deleting, _add_tools, _add_plugin_tools):
        add(commands)
    return parser


def _add_common(parser: ArgumentParser, *, with_json: bool = True) -> None:
    # These have no defaults of their own, so that they work both before and after the command's name.
    group = parser.add_argument_group("common options", argument_default=argparse.SUPPRESS)
    if with_json:
        _switch(group, "--json", help="print one JSON object a line")
    _switch(group, "--stats", help="print the request and cache counts to stderr")
    _switch(group, "--progress", help="show a transfer's progress in a log too")
    _switch(group, "-v", "--verbose", help="name each file that is changed, and log each request to stderr")
    _switch(group, "-q", "--quiet", help="print no progress, no warnings and no names of changed files")
    group.add_argument("--profile", metavar="NAME", help="short for -o s3.profile=NAME")
    group.add_argument("--endpoint-url", metavar="URL", help="short for -o s3.endpoint=URL")
    about = "a plugin's option, as in s3.anonymous=true"
    group.add_argument(
        "-o",
        "--option",
        action="append",
        dest=_OPTIONS_OF + parser.prog,
        metavar="SCHEME.NAME=VALUE",
        help=about,
    )
    group.add_argument("--disk-cache", metavar="FOLDER", help="in place of MODFS_DISK_CACHE")


def _switch(parser: Any, *names: str, **details: str) -> None:
    parser.add_argument(*names, action="store_true", **details)


def _command(
    commands: Any, name: str, function: Callable[[Console], int | None] | None, about: str
) -> ArgumentParser:
    has_sizes = name in ("ls", "du")  # For these, a shell user expects -h to mean "human-readable".
    parser: ArgumentParser = commands.add_parser(name, help=about, description=about, add_help=not has_sizes)
    if has_sizes:
        parser.add_argument("--help", action="help", help="show this help message and exit")
        _switch(parser, "-h", "-H", "--human-readable", help="give sizes in KiB, MiB and so on")
    parser.set_defaults(run=function)
    _add_common(parser, with_json=name != "conformance")
    return parser


def _urls(parser: ArgumentParser) -> None:
    parser.add_argument("urls", nargs="+", metavar="URL")


def _recursive(parser: ArgumentParser) -> None:
    _switch(parser, "-r", "-R", "--recursive", help="include all that is in a directory")


def _version_id(parser: ArgumentParser) -> None:
    parser.add_argument("--version-id", metavar="ID", help="an old version, as ls --versions names it")


def _filters(parser: ArgumentParser) -> None:
    for flag, verb in (("--include", "take only"), ("--exclude", "leave alone")):
        about = f"{verb} the names that match, as in .gitignore"
        parser.add_argument(flag, action="append", default=[], metavar="PATTERN", help=about)
    _switch(parser, "--dry-run", "--dryrun", help="only say what would be done")


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name, value


def _attributes(parser: ArgumentParser) -> None:
    repeated: dict[str, Any] = {"type": _pair, "action": "append", "default": [], "metavar": "NAME=VALUE"}
    parser.add_argument("--property", help="such as storage_class or kms_key", **repeated)
    parser.add_argument("--metadata", help="replaces the source's", **repeated)
    parser.add_argument("--content-type", metavar="TYPE")
    _switch(parser, "--guess-type", help="give a file with no content type one by its name")
    parser.add_argument("--dask", metavar="ADDRESS", help="copy a tree on the workers of this Dask scheduler")


def _add_reading(commands: Any) -> None:
    parser = _command(commands, "ls", ls.ls, "list directories, buckets, or what a quoted pattern matches")
    parser.add_argument("urls", nargs="*", metavar="URL")
    _recursive(parser)
    _switch(parser, "-l", "--long", help="show sizes and times")
    _switch(parser, "-d", "--directory", help="show a directory itself, and not what is in it")
    _switch(parser, "-t", dest="by_time", help="put the newest first")
    _switch(parser, "-S", dest="by_size", help="put the largest first")
    _switch(parser, "-a", "-1", dest="unused", help="show all names, one a line, as ls always does")
    _switch(parser, "--versions", help="show each file's versions, newest first")

    parser = _command(commands, "cat", ls.cat, "write files' stored bytes to standard output")
    _urls(parser)
    parser.add_argument("--start", type=int, default=0, help="the first byte; below 0 it counts from the end")
    parser.add_argument("--length", type=int, help="how many bytes at most")
    _version_id(parser)

    parser = _command(commands, "stat", ls.stat, "describe files or directories")
    _urls(parser)
    _version_id(parser)

    parser = _command(commands, "du", ls.du, "add up sizes, in bytes")
    _urls(parser)
    _switch(parser, "-s", dest="unused", help="give one total for each URL, as du always does")

    parser = _command(commands, "sign", ls.sign, "make web addresses that need no credentials for a while")
    _urls(parser)
    parser.add_argument("--method", type=str.upper, choices=("GET", "PUT"), default="GET")
    parser.add_argument("--expires", type=int, default=3600, metavar="SECONDS", help="an hour by default")


def _add_copying(commands: Any) -> None:
    copy = _command(commands, "cp", changes.cp, "copy between any schemes; - is a pipe")
    move = _command(commands, "mv", changes.mv, "move files or directories between any schemes")
    for parser in (copy, move):
        parser.add_argument("sources", nargs="+", metavar="SOURCE")
        parser.add_argument("target", metavar="TARGET")
        about = "skip the files that the target has; if only one file is named, fail instead"
        _switch(parser, "-n", "--no-clobber", help=about)
        _switch(parser, "-f", "--force", help="replace files without asking, as is the default")
        _filters(parser)
    _recursive(copy)
    _version_id(copy)
    _attributes(copy)

    parser = _command(
        commands, "sync", changes.sync, "copy what is missing or changed into another directory"
    )
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("target", metavar="TARGET")
    _switch(parser, "--delete", help="also delete what the source lacks")
    _switch(parser, "--checksum", help="compare checksums or bytes, and trust no record of an earlier run")
    _filters(parser)
    _attributes(parser)


def _add_deleting(commands: Any) -> None:
    parser = _command(commands, "rm", changes.rm, "delete files")
    _urls(parser)
    _recursive(parser)
    _switch(parser, "-f", "--force", help="ignore what is missing")
    _filters(parser)

    parser = _command(commands, "mkdir", changes.mkdir, "make directories or buckets")
    _urls(parser)
    _switch(parser, "-p", "--parents", help="make parents too, but no bucket, and accept one that exists")

    _urls(_command(commands, "rmdir", changes.rmdir, "remove empty directories or buckets"))


def _add_tools(commands: Any) -> None:
    parser = _command(commands, "run", run.run, "run a command with modfs in place of s3fs, gcsfs and adlfs")
    parser.allow_abbrev = False
    about = "promise that the files under this URL do not change during the job, which saves their checks"
    parser.add_argument("--immutable", action="append", default=[], metavar="PREFIX", help=about)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")

    _command(commands, "config", config.run, "show each setting and option in force, and its source")

    parser = _command(commands, "doctor", doctor.run, "find out why a URL fails or is slow")
    parser.add_argument("url", metavar="URL")

    parser = _command(commands, "cache", None, "manage the disk cache")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    _command(actions, "info", cache.info, "show what it holds")
    _urls(_command(actions, "warm", cache.warm, "fetch files or directories into it"))
    _command(actions, "clear", cache.clear, "delete its entries")


def _add_plugin_tools(commands: Any) -> None:
    _command(commands, "schemes", plugins.schemes, "show each scheme, its origin and its ops")

    parser = _command(commands, "new-plugin", plugins.new_plugin, "write a plugin package to start from")
    parser.add_argument("name", metavar="NAME", help="the scheme")
    parser.add_argument("folder", nargs="?", metavar="FOLDER", help="where to write it (default: modfs-NAME)")

    about = "run the conformance suite in fresh folders under a URL"
    parser = _command(commands, "conformance", conformance.run, about)
    parser.add_argument("url", metavar="URL")
    _switch(parser, "-x", "--exit-first", help="stop at the first failure")
    _switch(parser, "--traceback", help="print where each failure arose")
    parser.add_argument("--accept", metavar="FILE", help="known failures, one 'CASE: REASON' a line")
    parser.add_argument("--json", dest="report", metavar="FILE", help="write the report there")
    parser.add_argument("--seed-url", metavar="URL", help="a writable place that a read-only scheme serves")
    parser.add_argument("-k", dest="only", default="", metavar="TEXT", help="run only the cases named so")
