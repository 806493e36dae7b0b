"""Makes one tree like another, copying only what differs."""

from __future__ import annotations

import dataclasses
import errno
import fnmatch
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import NamedTuple

from modfs._bulk import tree, tree_copy
from modfs._bulk.tree_copy import Plan
from modfs._files import copying, readers
from modfs._files.remote import RemoteFile
from modfs._files.verifying import with_checksums
from modfs._model.checksums import Checksum, quickest
from modfs._model.errors import os_error
from modfs._model.info import Info
from modfs._model.ops import WriteRequest
from modfs._model.progress import Progress
from modfs._model.tuning import TUNING
from modfs._model.urls import LOCAL_SCHEME, as_directory
from modfs._runtime import mapping
from modfs._store.store import Locate, Location


class SyncResult(NamedTuple):
    """Sorted names, relative to the two directories. A deleted directory's ends in a slash."""

    copied: list[str]
    deleted: list[str]
    skipped: list[str]


SyncResult.__module__ = "modfs._pickles"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    delete: bool
    checksum: bool
    include: Iterable[str]
    exclude: Iterable[str]
    dry_run: bool
    request: WriteRequest
    executor: Executor | None
    progress: Progress


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A pattern with a slash is for a whole relative name, or its start. Any other is for any one segment."""
    listed = [patterns] if isinstance(patterns, str) else list(patterns)

    def matches(name: str) -> bool:
        return any(
            fnmatch.fnmatchcase(name.rstrip("/"), pattern.strip("/"))
            or fnmatch.fnmatchcase(name, pattern.strip("/") + "/*")
            if "/" in pattern.rstrip("/")
            else any(fnmatch.fnmatchcase(part, pattern.rstrip("/")) for part in name.split("/"))
            for pattern in listed
        )

    return matches


def _digest(location: Location, kind: str) -> str:
    checksum = Checksum(kind)
    if location.store.is_native:
        with readers.open_file(location, "r", None)[0] as raw:
            for data in iter(lambda: raw.read(TUNING.piece_bytes), b""):
                checksum.update(data)
    else:
        with RemoteFile.open_to_stream(location) as file:
            for piece in file.stream():
                checksum.update(piece)
    return checksum.hexdigest()


def _by_checksums(sides: list[tuple[Location, Info]]) -> bool | None:
    """Says whether two files of one size are equal, or None if that would take a download."""
    stored = [(location, info) for location, info in sides if location.store.is_cached]
    at_hand = [location for location, _ in sides if not location.store.is_cached]
    if not stored:
        return _digest(at_hand[0], "sha256") == _digest(at_hand[1], "sha256")
    md5 = None
    for may_ask in (False, True):
        known = [(with_checksums(location, info) if may_ask else info).checksums for location, info in stored]
        if kind := quickest(known[0].keys() & known[-1].keys()):
            return known[0][kind] == (_digest(at_hand[0], kind) if at_hand else known[1][kind])
        # An ETag that is the other side's MD5 proves them equal, and one that is not proves nothing.
        tags = [sums.get("md5", info.version or "") for sums, (_, info) in zip(known, stored, strict=True)]
        if len(tags[0]) == 32:
            md5 = (md5 or _digest(at_hand[0], "md5")) if at_hand else tags[1]
            if md5 == tags[0]:
                return True
    return None


def _is_equal(source: Location, new: Info, target: Location, old: Info, *, may_trust_times: bool) -> bool:
    if new.size != old.size or target.store.is_link(target.path):
        return False
    if new.size == 0 or (is_equal := _by_checksums([(source, new), (target, old)])) is not None:
        return new.size == 0 or bool(is_equal)
    # A local file's mtime can be set back, as tar and cp -p do, but its ctime cannot.
    is_local = source.store.connection.scheme == LOCAL_SCHEME
    edited = max(new.mtime or 0, os.stat(source.path).st_ctime) if is_local else new.mtime
    if may_trust_times and edited and old.mtime and edited + TUNING.clock_slack_seconds < old.mtime:
        return True
    return _digest(source, "sha256") == _digest(target, "sha256")


def _behind_links(wanted: Plan, source: Location, target: Location) -> dict[str, str]:
    """The names in the target that the source's links lead to or through, each with one that needs it."""
    if source.server != target.server or not source.store.driver.has("is_link"):
        return {}
    root, needed = as_directory(target.store.real_path(target.path)), dict[str, str]()
    for name in (*(name for name, _ in wanted.files), *wanted.folders):
        path, steps = as_directory(source.path) + name.rstrip("/"), list[str]()
        while source.store.connection.scheme == LOCAL_SCHEME and os.path.islink(path) and len(steps) < 40:
            folder, last = os.path.split(os.path.join(os.path.dirname(path), os.readlink(path)))
            steps.append(path := os.path.join(os.path.realpath(folder), last))
        for step in (*steps, source.store.real_path(path) + "/" * name.endswith("/")):
            if (
                step.startswith(root)
                and needed.get(step[len(root) :], step[len(root) :]) == step[len(root) :]
            ):
                needed[step[len(root) :]] = name
    return needed


def sync(locate: Locate, source: Location, target: Location, options: Options) -> SyncResult:
    tree_copy.check_copy(source, target, options.request)
    if options.delete and tree_copy.is_inside(source, target):
        raise os_error(errno.EINVAL, target.url, "deleting would delete the source, which lies inside it")
    include = [options.include] if isinstance(options.include, str) else list(options.include)
    is_included, is_excluded = _matcher(include or "*"), _matcher(options.exclude)

    def is_chosen(name: str) -> bool:
        return is_included(name) and not is_excluded(name)

    everything, sources, targets = tree_copy.plan(source), as_directory(source.url), as_directory(target.url)
    wanted = Plan(
        [e for e in everything.files if is_chosen(e[0])], list(filter(is_chosen, everything.folders))
    )
    is_there = target.store.names.is_dir(as_directory(target.path))
    present = tree_copy.plan(target, follow_links=False) if is_there else Plan([], [])
    known, directories = dict(present.files), present.directories()

    def is_due(entry: tuple[str, Info]) -> bool:
        name, info = entry
        return name not in known or not _is_equal(
            locate(sources + name),
            info,
            locate(targets + name),
            known[name],
            may_trust_times=not options.checksum,
        )

    verdicts = mapping.in_order(is_due, wanted.files, TUNING.requests_per_read)
    due = [entry for entry, verdict in zip(wanted.files, verdicts, strict=True) if verdict]
    copied, doomed = {name for name, _ in due}, list[str]()
    needed = _behind_links(everything, source, target) if is_there else {}
    if clash := next((name for name in sorted(copied) if needed.get(name, name) != name), None):
        reason = f"the source's {needed[clash]!r} is a link to it, so replacing it would lose that file"
        raise os_error(errno.EINVAL, targets + clash, reason)
    if options.delete:
        spared = [name for name in (*known, *present.folders) if not is_chosen(name)]
        kept = {name for name, _ in everything.files} | everything.directories()
        kept |= Plan([], [*needed, *spared]).directories()
        doomed = sorted(name for name in (*known, *present.folders) if name not in kept and is_chosen(name))
    if not options.dry_run:
        options.progress.expect(sum(info.size or 0 for _, info in due))
        missing = Plan(due, sorted(set(wanted.folders) - directories))
        _apply(locate, source, target, missing, doomed, options, is_new=not is_there)
    return SyncResult(sorted(copied), doomed, sorted(name for name, _ in wanted.files if name not in copied))


def _apply(
    locate: Locate,
    source: Location,
    target: Location,
    missing: Plan,
    doomed: list[str],
    options: Options,
    is_new: bool,
) -> None:
    """Deletes only when every copy has succeeded. What takes a doomed name waits beside it until then."""
    root, staged = target._replace(path=as_directory(target.path)), dict[str, str]()
    if not target.store.is_flat:
        arriving = {name for name, _ in missing.files} | missing.directories()
        for name in doomed:
            if (rival := name.removesuffix("/") if name.endswith("/") else name + "/") in arriving:
                staged[rival] = copying.beside(root._replace(path=name)).path + "/" * rival.endswith("/")

    def place_of(name: str) -> str:
        rival = next(
            (rival for rival in staged if name == rival or (rival[-1] == "/" and name.startswith(rival))),
            None,
        )
        return name if rival is None else staged[rival] + name[len(rival) :]

    try:
        if any(missing) or is_new:
            tree_copy.copy_plan(
                locate, source, target, missing, options.request,
                progress=options.progress, executor=options.executor, renamed=place_of, replaces_links=True,
            )  # fmt: skip
        files = [name for name in doomed if not name.endswith("/")]
        tree.delete_names(locate, target, files, [name for name in doomed if name.endswith("/")])
        for name in list(staged):
            old, new = (
                root._replace(path=(root.path + each).removesuffix("/")) for each in (staged[name], name)
            )
            tree_copy.rename(locate, old, new, WriteRequest())
            del staged[name]
    finally:
        for name in staged.values():  # the source still has all of it
            leftover = root._replace(path=root.path + name)
            if leftover.store.names.is_dir(leftover.path):
                tree.rmtree(locate, leftover)
            elif leftover.store.names.is_file(leftover.path):
                copying.remove(leftover)
