"""A plugin written against the first release. Edit it only to make an upgrade step of CHANGELOG.md."""

import concurrent.futures
import dataclasses
import itertools
import random
import threading

from modfs import plugin as api

DATA = random.Random(0).randbytes(70_000)
KEPT = {"kept": (api.Info(size=len(DATA), version="1"), DATA)}
lengths_asked = []


class InParts(api.Upload):
    """Waits for tasks of its own, in both of the ways that a Future allows."""

    def __init__(self, store, path, request):
        self.store, self.path, self.request, self.parts = store, path, request, []

    def write(self, data):
        self.parts.append(self.store.context.submit(bytes(data).__bytes__))

    def commit(self):
        assert not concurrent.futures.wait(self.parts[1:], 30).not_done
        data = b"".join(part.result() for part in self.parts)
        return self.store.context.retry(lambda: self.store.put(self.path, self.request, data))

    def abort(self):
        self.parts = []


class Store:
    def __init__(self, context):
        self.context, self.files, self.lock = context, dict(KEPT), threading.RLock()
        self.versions = itertools.count(2)

    def find(self, path):
        if (file := self.files.get(path)) is None:
            raise FileNotFoundError
        return file

    def read(self, path, request):
        self.context.record_request(f"read {path} within {self.context.timeout}")
        lengths_asked.append(request.length)
        info, data = self.find(path)
        data = data[request.start : request.start + request.length]
        pieces = (data[at : at + 50_000] for at in range(0, len(data), 50_000))
        span = (request.start, request.start + len(data)) if data else None
        return api.Download(info=info, body=pieces, span=span)

    def list(self, directory, request):
        for key, (info, _) in sorted(self.files.copy().items()):
            if key.startswith(directory):
                yield dataclasses.replace(info, name=key[len(directory) :])

    def check(self, path, version):
        if version is not None and (path not in self.files or self.files[path][0].version != version):
            raise api.FileChangedError

    def put(self, path, request, data):
        with self.lock:
            self.check(path, request.if_version)
            if request.exclusive and path in self.files:
                raise FileExistsError
            self.files[path] = (api.Info(size=len(data), version=str(next(self.versions))), data)
            return self.files[path][0]

    def delete(self, path, request):
        with self.lock:
            self.find(path)
            self.check(path, request.if_version)
            del self.files[path]


def connect(context, *, name="released"):
    store = Store(context)
    return api.Ops(
        stat=lambda path: store.find(path)[0],
        read=store.read,
        list=store.list,
        create=lambda path, request: InParts(store, path, request),
        delete=store.delete,
        traits=api.Traits(versions=True, exclusive_create=True, conditional_write=True),
        store_id=name,
    )


def stat_kept(path):
    return KEPT[path][0]


def read_kept(path, request):
    return api.Download(info=KEPT[path][0], body=KEPT[path][1], whole=True)


plugin = api.Plugin(scheme="old", ops=connect, api_version=1)
table = api.Plugin(scheme="table", ops=api.Ops(stat=stat_kept, read=read_kept))
