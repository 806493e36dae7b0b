"""Decides which source goes to which target in the fsspec adapter's ``get``, ``put``, ``copy`` and ``mv``.

fsspec has detailed rules for that. To follow them exactly, ``_pairs`` does a dry run of fsspec's own method,
and records the transfers that it would make. Nothing in this module changes a file.
"""

from __future__ import annotations

import errno
import os
import re
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from modfs._bulk import tree
from modfs._bulk.glob import as_pattern, has_magic
from modfs._integrations.fsspec_lookups import Lookups
from modfs._model import urls
from modfs._model.errors import os_error
from modfs._model.info import Info


def _expand_local(paths: Any, recursive: bool, maxdepth: int | None) -> dict[str, Info | None]:
    """Expands local paths as fsspec does, except that a name that exists is never a pattern."""
    disk, names = LocalFileSystem(), set()
    for path in paths if isinstance(paths, list | tuple | set) else [paths]:
        text = disk._strip_protocol(path)
        pattern = None if has_magic(text) and os.path.lexists(text) else as_pattern(text, os.path.isdir)
        if pattern == text:
            names.update(disk.expand_path(path, recursive=recursive, maxdepth=maxdepth))
            continue
        if not (matches := disk.glob(pattern, maxdepth) if pattern else [text]):
            raise os_error(errno.ENOENT, text)
        for match in matches:
            names.add(match)
            names.update(disk.find(match, maxdepth, withdirs=True) if recursive else ())
    return {name: Info(is_dir=os.path.isdir(name)) for name in sorted(names)}


class Planning(Lookups):
    def _pairs(
        self,
        call: Callable[..., Any],
        source: Any,
        target: Any,
        recursive: bool,
        maxdepth: int | None = None,
        *,
        is_upload: bool = False,
    ) -> list[tuple[str, str, Info | None]]:
        """Returns each source and target that fsspec's own get or copy would use, with any listed Info.

        ``call`` runs with a substitute for ``self`` that records each transfer and performs none. This
        assumes that fsspec's method uses no attributes besides those of ``planner``. With ``is_upload`` the
        sources are local files.
        """
        listed: dict[str, Info | None] = {}
        pairs: list[tuple[str, str, Info | None]] = []

        def expand_path(*args: Any, **kwargs: Any) -> list[str]:
            listed.update((_expand_local if is_upload else self._expand)(source, recursive, maxdepth))
            for name in source if isinstance(source, list) else [source]:
                if recursive and not is_upload and (info := listed.get(name)) and info.is_dir:
                    self._is_directory(name)  # This raises if the name is ambiguous.
            return list(listed)

        def note(source: str, target: str, **_: Any) -> None:
            pairs.append((source, target, listed.get(source)))

        planner = SimpleNamespace(
            expand_path=expand_path, get_file=note, cp_file=note, _strip_protocol=self._strip_protocol,
            isdir=lambda path: info.is_dir if (info := listed.get(path)) else self.isdir(path),
        )  # fmt: skip
        # fsspec chooses other targets for a source that has wildcard characters, even if they are part of a
        # real name. So it is shown such a name without them. ``expand_path`` above uses the real one.
        shown = source
        if isinstance(source, str) and has_magic(source):
            is_literal = os.path.lexists(source) if is_upload else not self._is_pattern(source)
            shown = re.sub(r"[*?[]", "_", source) if is_literal else source
        call(planner, shown, target, recursive, maxdepth=maxdepth)
        if not pairs and source:  # By fsspec's convention this is not an error, so it only warns.
            message = f"nothing was copied from {source!r}; a directory needs recursive=True"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return pairs

    def _is_directory(self, path: str) -> bool:
        """Says whether a recursive call is to treat the path as a directory.

        It raises if the path names both a directory and a file that is not empty.
        """
        location = self._location(path)
        return tree.is_directory(location, location.stat())

    def _moves(self, path1: Any, path2: Any) -> list[tuple[str, str]]:
        """Returns each source and target of a move. A directory is one source, and moves whole."""
        folder = urls.as_directory(self._strip_protocol(path2))
        if isinstance(path1, list):
            pairs = [(source, folder + urls.base_name(source)) for source in self.expand_path(path1)]
        elif self._is_pattern(path1):
            matches = self._expand(path1)
            folders = {name + "/" for name, info in matches.items() if info and info.is_dir}
            sources = [name for name in matches if folders.isdisjoint(urls.ancestors(name))]
            # As in a copy, the matches keep their paths below the deepest directory that holds them all.
            shared = set.intersection(*(set(urls.ancestors(name)) for name in sources))
            start = max(map(len, shared), default=0)
            pairs = [(source, folder + source[start:]) for source in sources]
        else:
            source, is_into = self._as_written(path1), str(path2).endswith("/") or self.isdir(path2)
            return [(source, folder + urls.base_name(source) if is_into else path2)]
        targets = {target for _, target in pairs}
        if len(targets) < len(pairs):
            raise ValueError("two of the files to move have the same name")
        if taken := [source for source, _ in pairs if source in targets]:
            raise os_error(errno.EINVAL, taken[0], "it is both a source and a target of the move")
        return pairs
