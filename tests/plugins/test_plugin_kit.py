"""The guide's WebDAV plugin on a real server, and the traits that it stands on."""

import asyncio
import contextlib
import errno
import json
import sys
import threading
from dataclasses import replace

import pytest

import modfs
from conformance_runs import SLOW, check_docs, run
from modfs.plugin import Info, Ops, Plugin, TransientError, WriteRequest, http
from modfs.plugin.http import AsyncCommit, PartUpload
from modfs_conformance import Target
from modfs_plugins import memory
from support import ROOT, eventually, examples, run_server

CODE = examples(ROOT / "docs/plugins-http.md")
OPTIONS = {"login": "me:secret", "tls": False}


@pytest.fixture
def plugin():
    exec(CODE, names := {"__name__": "modfs_dav"})
    return names["plugin"]


@contextlib.contextmanager
def webdav(folder):
    folder.mkdir()
    users = {"simple_dc": {"user_mapping": {"*": {"me": {"password": "secret"}}}}}
    (config := folder.with_suffix(".json")).write_text(json.dumps(users))
    start = [sys.executable, "-m", "wsgidav.server.server_cli", "-H", "127.0.0.1", "-qqq", "-c", config]
    with run_server(lambda port: [*start, "-r", folder, "-p", port]) as port:
        yield f"dav://127.0.0.1:{port}"


def test_the_guides_plugin_passes_the_suite(plugin, tmp_path):
    assert len(CODE.splitlines()) < 80
    with webdav(tmp_path / "a") as root:
        results = run(Target(root + "/base", plugin=plugin, options=OPTIONS), without=SLOW, modes=["cached"])
    check_docs("`dav`, the guide's", results)
    assert list((tmp_path / "a").iterdir()) == []


def test_a_move_between_two_servers(plugin, tmp_path):
    fs = modfs.FileSystem(options={"dav": OPTIONS})
    fs.register(plugin)
    with webdav(tmp_path / "a") as one, webdav(tmp_path / "b") as other:
        fs.makedirs(one + "/d/e")
        fs.write_bytes(one + "/d/e/f", b"data")
        fs.rename(one + "/d", other + "/d")
        with pytest.raises(PermissionError, match="root"):
            fs.rmtree(other)
        with pytest.raises(OSError) as refusal:
            fs.rmdir(other + "/d")
    assert refusal.value.errno == errno.ENOTEMPTY
    assert (list((tmp_path / "a").iterdir()), (tmp_path / "b/d/e/f").read_bytes()) == ([], b"data")


def test_moves_that_would_destroy_something(plugin, tmp_path):
    fs = modfs.FileSystem(options={"dav": OPTIONS})
    fs.register(plugin)
    with webdav(tmp_path / "a") as root:
        for name in "de":
            fs.mkdir(f"{root}/{name}")
            fs.write_text(f"{root}/{name}/f", name)
        with pytest.raises(FileExistsError):
            fs.rename(root + "/d", root + "/e", overwrite=False)
        with pytest.raises(OSError, match="same file"):
            fs.rename(root + "/d/f", root.replace(".1:", ".1:0") + "/d/f")
    assert [(tmp_path / "a" / name / "f").read_text() for name in "de"] == ["d", "e"]


def test_fast_paths_stay_on_one_host():
    ops, calls = memory.connect(None, private=True), []

    def noting(op):
        return lambda source, target, request: calls.append((source, target)) or op(source, target, request)

    def delete_many(paths):
        calls.append(tuple(paths))
        return dict.fromkeys(paths, OSError())

    fs, traits = modfs.FileSystem(), replace(ops.traits, hosts=True)
    ops = replace(
        ops, copy=noting(ops.copy), rename=noting(ops.rename), delete_many=delete_many, traits=traits
    )
    fs.register(Plugin(scheme="far", ops=ops))
    fs.write_bytes("far://a/1", b"data")
    for target in ("a/2", "b/1", "b/2", "b/3"):
        fs.copy("far://a/1", f"far://{target}")
    fs.rename("far://b/3", "far://a/3")
    fs.as_fsspec().rm(["far/a/1", "far/a/2", "far/b/1", "far/b/2"])
    assert sorted(calls) == [("a/1", "a/2"), ("a/1", "a/2"), ("b/1", "b/2")]
    assert (fs.listdir("far://a"), fs.listdir("far://b")) == (["3"], [])
    assert modfs.Path("far://a/1", filesystem=fs).anchor == "far://a/"
    with pytest.raises(ValueError, match="needs a host"):
        fs.stat("far:///f")


def test_derived_errors_need_real_directories():
    ops = memory.connect(None, private=True)
    with pytest.raises(modfs.PluginError, match="derive_errors"):
        modfs.register(
            Plugin(scheme="flat", ops=replace(ops, traits=replace(ops.traits, derive_errors=True)))
        )


def test_the_guide_defines_every_trait_and_every_name_of_the_kit():
    for name in vars(modfs.plugin.Traits()):
        assert f"\n| `{name}` |" in (ROOT / "docs/plugins.md").read_text()
    for name in http.__all__:
        assert f"`{name}" in (ROOT / "docs/plugins-http.md").read_text()


@pytest.mark.parametrize("op", ["copy", "rename"])
def test_a_lost_reply_is_not_taken_for_a_conflict(pauses, op):
    ops, fs = memory.connect(None, private=True), modfs.FileSystem()

    def unheard(*args):
        getattr(ops, op)(*args)
        raise ConnectionResetError

    fs.register(Plugin(scheme="far", ops=replace(ops, **{op: unheard})))
    fs.write_bytes("far://f", b"data")
    with pytest.raises(OSError, match="may have succeeded"):
        getattr(fs, op)("far://f", "far://g", overwrite=False)


async def _awaited(*args):
    return "x"


@pytest.mark.parametrize("ops", [{"real_path": _awaited}, {"open": print, "create": _awaited}])
def test_an_op_that_is_called_directly_cannot_be_async(ops):
    with pytest.raises(modfs.PluginError, match="plain function"):
        modfs.FileSystem().register(Plugin(scheme="toy", ops=Ops(stat=print, read=print, **ops)))


@pytest.mark.parametrize("held", ["create", "begin"])
async def test_what_a_blocking_plugin_opens_during_a_cancel_is_cleaned_up(held):
    calls, reached, go_on = [], threading.Event(), threading.Event()

    def step(name):
        if name == held:
            reached.set()
            go_on.wait(30)
        calls.append(name)

    class Parts(PartUpload):
        put_whole = put_part = finish = print

        def begin(self):
            step("begin")

        def cancel(self):
            calls.append("cancel")

        def abort(self):
            super().abort()
            calls.append("abort")

    def connect(context):
        return Ops(
            stat=print, read=print, create=lambda _, request: (step("create"), Parts(context, 10, request))[1]
        )

    fs = modfs.FileSystem()
    fs.register(Plugin(scheme="toy", ops=connect))
    task = asyncio.ensure_future(fs.aio.write_bytes("toy://f", bytes(3 << 20)))
    await asyncio.to_thread(reached.wait, 30)
    task.cancel()
    await asyncio.wait([task])
    go_on.set()
    await asyncio.to_thread(eventually, lambda: "abort" in calls)
    if held == "create":
        assert calls == ["create", "abort"]
    else:
        # A part may set out before the cancel reaches it, and then the upload is rightly cancelled twice.
        once, twice = ["create", "begin", "cancel", "abort"], ["create", "begin", "cancel", "cancel", "abort"]
        assert calls in (once, twice)


async def test_an_async_commit_awaits_the_question_about_its_bytes(pauses):
    errors = [TransientError(), FileNotFoundError()]

    async def send():
        raise errors.pop(0)

    async def stat():
        return Info(size=1)

    async def has_my_bytes(info):
        return False

    context = modfs.FileSystem()._engine.locate("mem://f").store.connection
    with pytest.raises(OSError, match="may have succeeded"):
        await AsyncCommit(context, WriteRequest(), stat).publish(send, has_my_bytes)
