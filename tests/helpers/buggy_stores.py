"""Stores with one bug each. A model wrote them from the docs alone, without seeing the suite's cases."""

import hashlib
import itertools
import zlib
from dataclasses import replace
from fnmatch import fnmatchcase
from urllib.parse import unquote

from modfs.plugin import Download, Info, Page, WriteRequest
from plain_store import PAGE, PART, Store


class GenerationRestarts(Store):
    """Versions count up for each key, and start again after a delete."""

    def version(self, path, data):
        return str(int(self.files[path][0].version) + 1 if path in self.files else 1)


class ClockVersion(Store):
    """The version is the time in milliseconds and the size, so quick rewrites share one."""

    # Each write takes 0.4 ms on this clock. On the real one, a busy machine would hide the bug.
    microseconds = itertools.count(step=400)

    def version(self, path, data):
        return f"{next(self.microseconds) // 1000}-{len(data)}"


class SampledVersion(Store):
    """The version hashes only the size and the first and last 64 KiB."""

    def version(self, path, data):
        return f"{hashlib.md5(data[:65536] + data[-65536:]).hexdigest()}-{len(data)}"


class CommitRace(Store):
    """A commit checks its condition, and then hashes the data before it takes the lock again."""

    def publish(self, path, request, parts):
        self.check(path, request.exclusive, request.if_version)
        return self.put(path, b"".join(parts), self.attributes(request))


class AppendRace(Store):
    """An append checks and reads its base in one step, and publishes in another."""

    def extend(self, path, request, parts):
        with self.lock:
            self.check(path, request.exclusive, request.if_version)
            info, data = self.files.get(path, (None, b""))
        return self.put(path, b"".join([data, *parts]), self.attributes(request, info))


class ExclusiveCopyRace(Store):
    """A copy checks that its target is free, and publishes in a later step."""

    def copy(self, source, target, request):
        info, data = self.get(source)
        self.check(source, version=request.source.version)
        self.check(target, request.exclusive)
        return self.put(target, data, self.attributes(WriteRequest(properties=request.properties), info))


class RenameRace(Store):
    """A rename copies outside the lock and then deletes, so it can delete a newer source."""

    def rename(self, source, target, request):
        if request.exclusive or source == target:
            return super().rename(source, target, request)
        info, data = self.get(source)
        self.check(source, version=request.source.version)
        info = self.put(target, data, self.attributes(WriteRequest(properties=request.properties), info))
        self.delete_many([source])
        return info


class LiveBody(Store):
    """A body streams from whatever is at the path now, under the version that it began with."""

    def read(self, path, request):
        info = self.stat(path)
        stop = min(request.start + request.length, info.size)
        body = (self.get(path)[1][at : min(at + 65536, stop)] for at in range(request.start, stop, 65536))
        return Download(info=info, body=body)


class EchoedVersion(Store):
    """A read reports the version that was asked for, whichever it read."""

    def read(self, path, request):
        got = super().read(path, request)
        return replace(got, info=replace(got.info, version=request.version or got.info.version))


class MultipartUnconditional(Store):
    """Completing an upload of several parts leaves out if_version."""

    def publish(self, path, request, parts):
        return super().publish(path, replace(request, if_version=None) if len(parts) > 1 else request, parts)


class MultipartBare(Store):
    """An upload of several parts leaves out the content headers."""

    def publish(self, path, request, parts):
        return super().publish(path, replace(request, properties=None) if len(parts) > 1 else request, parts)


class PartsSortedAsText(Store):
    """Parts are joined in the order of their names, so part 10 comes before part 2."""

    def publish(self, path, request, parts):
        order = sorted(range(1, len(parts) + 1), key=str)
        return super().publish(path, request, [parts[number - 1] for number in order])


class EmptyFastPath(Store):
    """An empty file takes the shortcut for directory markers, which is never exclusive."""

    def publish(self, path, request, parts):
        return super().publish(path, request if any(parts) else replace(request, exclusive=False), parts)


class ConditionRevives(Store):
    """A write's if_version is compared only if there is a file, so it brings back a deleted one."""

    def publish(self, path, request, parts):
        with self.lock:
            request = request if path in self.files else replace(request, if_version=None)
            return super().publish(path, request, parts)


class AppendChecksSize(Store):
    """An append is conditional on its offset instead of on the version."""

    def extend(self, path, request, parts):
        with self.lock:
            if request.base and path in self.files and self.stat(path).size == request.base.size:
                request = replace(request, if_version=None)
            return super().extend(path, request, parts)


class AppendChecksumsTail(Store):
    """After an append, the checksums cover only the new bytes."""

    def extend(self, path, request, parts):
        with self.lock:
            info = replace(super().extend(path, request, parts), checksums=self.checksums(b"".join(parts)))
            self.files[path] = (info, self.files[path][1])
            return info


class UnpaddedCrc(Store):
    """The CRC loses its leading zeros, for one file in sixteen."""

    def checksums(self, data):
        return {"crc32": f"{zlib.crc32(data):x}"}


class OverwriteKeepsEncoding(Store):
    """An overwrite that names no content encoding keeps the old file's."""

    def publish(self, path, request, parts):
        with self.lock:
            encoding = request.content_encoding or self.files.get(path, (Info(),))[0].content_encoding
            return super().publish(path, replace(request, content_encoding=encoding), parts)


class EmptyValuesDropped(Store):
    """Metadata with an empty value is taken as unset."""

    def attributes(self, source, base=None):
        kept = super().attributes(source, base)
        return {**kept, "metadata": {key: value for key, value in kept["metadata"].items() if value}}


class CopyReplacesAttributes(Store):
    """A copy that sets a property loses the source's other attributes, as with S3's REPLACE."""

    def copy(self, source, target, request):
        with self.lock:
            info, only = super().copy(source, target, request), WriteRequest(properties=request.properties)
            return self.put(target, self.get(target)[1], self.attributes(only)) if only.properties else info


class LargeCopyBare(Store):
    """A copy of more than one part is assembled as a new upload, without the metadata."""

    def copy(self, source, target, request):
        with self.lock:
            info = super().copy(source, target, request)
            bare = {**self.attributes(info), "metadata": {}}
            return self.put(target, self.get(target)[1], bare) if info.size > PART else info


class CopySourceDecoded(Store):
    """A copy's source goes unescaped into a header, which the store percent-decodes."""

    def copy(self, source, target, request):
        return super().copy(unquote(source), target, request)


class RefusedRenameDeletes(Store):
    """A rename cleans up its source in a finally block, even if the target was refused."""

    def rename(self, source, target, request):
        with self.lock:
            try:
                return self.copy(source, target, request)
            finally:
                self.delete_many({source} - {target})


class BatchTruncated(Store):
    """A batch delete silently drops the keys beyond the store's limit, which is Azure's 256."""

    def delete_many(self, paths):
        return super().delete_many(paths[:256])


class BatchExpands(Store):
    """A batch delete goes through an API that also expands wildcards."""

    def delete_many(self, paths):
        with self.lock:
            patterns = [path for path in paths if set(path) & set("*?[")]
            more = {key for pattern in patterns for key in self.files if fnmatchcase(key, pattern)}
            return super().delete_many(more.union(paths))


class OffsetPaging(Store):
    """The page token is an offset, so a delete during a listing hides a file that nobody touched."""

    def page(self, found, request):
        stop = int(request.token or 0) + PAGE
        return sorted(found)[stop - PAGE : stop], str(stop) if stop < len(found) else None


class ShortPageEndsListing(Store):
    """A page of keys that folds into fewer entries is taken for the last, so a big folder hides the rest."""

    def list(self, directory, request):
        page = self.list_recursive(directory, request)
        folders = sorted({info.name.partition("/")[0] for info in page.entries if "/" in info.name})
        entries = [info for info in page.entries if "/" not in info.name]
        entries += [Info(name=name, is_dir=True) for name in folders]
        return Page(entries=entries, next_token=page.next_token if len(entries) == PAGE else None)


class PrefixRangeTooShort(Store):
    """A listing scans from the prefix to prefix + U+FFFF, and misses names that go on with an emoji."""

    def names(self, directory, prefix):
        low = directory + prefix
        return {key[len(directory) :]: key for key in self.files if low <= key <= low + "\uffff"}


class CaselessListing(Store):
    """A listing matches its directory in any case, as SQLite's LIKE does."""

    def names(self, directory, prefix):
        low = (directory + prefix).encode().lower()
        return {key[len(directory) :]: key for key in self.files if key.encode().lower().startswith(low)}


class RecursiveSkipsMarkers(Store):
    """The recursive listing leaves out markers, so trees lose their empty directories."""

    def list_recursive(self, directory, request):
        page = super().list_recursive(directory, request)
        return replace(page, entries=[info for info in page.entries if not info.name.endswith("/")])


class MissLeaksConnection(Store):
    """A read that fails keeps its connection, until the pool of a hundred is empty."""

    def read(self, path, request):
        if not self.slots.acquire(blocking=False):
            raise TimeoutError("no free connection")
        download = super().read(path, request)
        self.slots.release()
        return download


class AbortLeaksSession(Store):
    """Only a commit frees an upload's session, so a hundred aborts stop all writing."""

    def create(self, path, request):
        if not self.slots.acquire(blocking=False):
            raise TimeoutError("no free upload session")
        return super().create(path, request)

    def publish(self, path, request, parts):
        self.slots.release()
        return super().publish(path, request, parts)
