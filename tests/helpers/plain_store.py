"""A correct in-memory store with every fast path, in steps that a subclass can get wrong."""

import hashlib
import threading
import time
import uuid
import zlib
from dataclasses import replace
from functools import partial

from modfs.plugin import Download, FileChangedError, Info, Ops, Page, Plugin, Traits, Upload, WriteRequest

PART = 5 << 20  # S3's smallest part
PAGE = 1000  # S3's limit on a listing page
HEADERS = ("cache_control", "content_disposition", "content_language")
ATTRIBUTES = ("content_type", "content_encoding", "metadata", "properties")
OPS = (
    "stat",
    "read",
    "list",
    "list_recursive",
    "create",
    "append",
    "delete",
    "delete_many",
    "copy",
    "rename",
)


class Chunked(Upload):
    def __init__(self, publish):
        self.publish, self.parts = publish, [bytearray()]

    def write(self, data):
        while len(data):
            if len(self.parts[-1]) == PART:
                self.parts.append(bytearray())
            room = PART - len(self.parts[-1])
            self.parts[-1] += data[:room]
            data = data[room:]

    def commit(self):
        return self.publish(self.parts)

    def abort(self):
        self.parts = []


class Store:
    def __init__(self):
        self.files, self.lock = {}, threading.RLock()
        self.slots = threading.Semaphore(100)  # a connection pool, for the subclasses that have one

    def get(self, path):
        with self.lock:
            if path not in self.files:
                raise FileNotFoundError
            return self.files[path]

    def check(self, path, exclusive=False, version=None):
        with self.lock:
            if exclusive and path in self.files:
                raise FileExistsError
            if version is not None and (path not in self.files or self.files[path][0].version != version):
                raise FileChangedError

    def version(self, path, data):
        return uuid.uuid4().hex

    def checksums(self, data):
        return {"md5": hashlib.md5(data).hexdigest(), "crc32": f"{zlib.crc32(data):08x}"}

    def attributes(self, source, base=None):
        kept = {name: getattr(source, name) or getattr(base, name, None) for name in ATTRIBUTES}
        properties = {**(base.properties if base else {}), **(source.properties or {})}
        return {**kept, "metadata": dict(kept["metadata"] or {}), "properties": properties}

    def put(self, path, data, attributes):
        info = Info(size=len(data), mtime=time.time(), checksums=self.checksums(data), **attributes)
        with self.lock:
            info = replace(info, version=self.version(path, data))
            self.files[path] = (info, data)
        return info

    def stat(self, path):
        info = self.get(path)[0]
        return replace(info, checksums=dict(info.checksums), **self.attributes(info))

    def read(self, path, request):
        with self.lock:
            info, data = self.stat(path), self.get(path)[1]
        return Download(info=info, body=data[request.start : request.start + request.length])

    def names(self, directory, prefix):
        return {key[len(directory) :]: key for key in self.files if key.startswith(directory + prefix)}

    def page(self, found, request):
        names = sorted(name for name in found if request.token is None or name > request.token[1:])
        return names[:PAGE], ">" + names[PAGE - 1] if len(names) > PAGE else None

    def listing(self, found, request):
        names, token = self.page(found, request)
        entries = [
            replace(self.stat(found[name]), name=name) if found[name] else Info(name=name[:-1], is_dir=True)
            for name in names
        ]
        return Page(entries=entries, next_token=token)

    def list(self, directory, request):
        with self.lock:
            found = {}
            for name, key in self.names(directory, request.prefix).items():
                head, slash, _ = name.partition("/")
                found[head + slash] = None if slash else key
            return self.listing(found, request)

    def list_recursive(self, directory, request):
        with self.lock:
            return self.listing(self.names(directory, request.prefix), request)

    def create(self, path, request):
        return Chunked(partial(self.publish, path, request))

    def publish(self, path, request, parts):
        with self.lock:
            self.check(path, request.exclusive, request.if_version)
            return self.put(path, b"".join(parts), self.attributes(request))

    def append(self, path, request):
        return Chunked(partial(self.extend, path, request))

    def extend(self, path, request, parts):
        with self.lock:
            self.check(path, request.exclusive, request.if_version)
            info, data = self.files.get(path, (None, b""))
            return self.put(path, b"".join([data, *parts]), self.attributes(request, info))

    def delete(self, path, request):
        with self.lock:
            self.get(path)
            self.check(path, version=request.if_version)
            del self.files[path]

    def delete_many(self, paths):
        with self.lock:
            return {path: FileNotFoundError() for path in paths if self.files.pop(path, None) is None}

    def copy(self, source, target, request):
        with self.lock:
            info, data = self.get(source)
            self.check(source, version=request.source.version)
            self.check(target, request.exclusive)
            return self.put(target, data, self.attributes(WriteRequest(properties=request.properties), info))

    def rename(self, source, target, request):
        with self.lock:
            info = Store.copy(self, source, target, request)
            if source != target:
                del self.files[source]
            return info


def connect(cls, context):
    store = cls()
    flags = ("versions", "exclusive_create", "conditional_write", "attributes", "checksums")
    traits = Traits(
        properties=HEADERS, ordered_listing=getattr(cls, "is_ordered", False), **dict.fromkeys(flags, True)
    )
    return Ops(traits=traits, **{name: getattr(store, name) for name in OPS})


def plugin(cls) -> Plugin:
    return Plugin(scheme="blind", ops=partial(connect, cls))
