import asyncio
import contextlib
import errno
import gc
import io
import itertools
import mmap
import os
import shutil
import stat
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import modfs
from modfs._runtime import loop
from modfs_conformance._servers import faults
from support import MIB, eventually, finish, is_download, noise, race, run_python, start_python

AS_NOBODY = """
    import modfs, os, sys, warnings
    modfs.write_text(os.devnull, "loads all that is needed")
    if os.geteuid() == 0:
        os.setgid(65534); os.setuid(65534)
"""


@pytest.fixture(params=["nameless", "named"])
def staging(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_a_write_keeps_permissions_and_goes_through_a_link(tmp_path, staging):
    (real := tmp_path / "real").write_text("old")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to("real")
    modfs.write_text(link, "new")
    assert (link.is_symlink(), real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (True, "new", 0o640)
    assert sorted(os.listdir(tmp_path)) == ["link", "real"]


def test_a_new_file_follows_the_umask_and_an_abort_leaves_nothing(tmp_path, staging):
    (tmp_path / "builtin").write_text("")
    modfs.write_text(tmp_path / "ours", "")
    modfs.open(tmp_path / "aborted", "w").abort()
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "builtin").stat().st_mode
    assert sorted(os.listdir(tmp_path)) == ["builtin", "ours"]


def test_it_syncs_before_it_publishes(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append((tmp_path / "f").exists()))
    modfs.write_text(tmp_path / "f", "text")
    assert seen == [False, True]  # the file, and then its folder


def test_standard_output_as_a_pipe_and_as_a_file(tmp_path):
    code = "import modfs; modfs.write_text('/dev/stdout', 'text')"
    assert run_python(code) == "text"
    with open(tmp_path / "out", "w+") as out:
        finish(start_python(code, stdout=out))
        assert out.read() == "text"


def test_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=modfs.write_text, args=(pipe, "text"))
    writer.start()
    assert modfs.read_text(pipe) == "text"
    writer.join()
    assert pipe.is_fifo()


def test_read_only_folders_and_files():
    code = (
        AS_NOBODY
        + """
    with warnings.catch_warnings(record=True) as caught:
        modfs.write_text(sys.argv[1] + "/shut/writable", "new")
    print("while it is overwritten" in str(caught[0].message))
    for name in ("shut/absent", "read-only"):
        try: modfs.write_text(f"{sys.argv[1]}/{name}", "new")
        except PermissionError as error: print(error.filename.endswith(name))
    """
    )
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(f"{folder}/shut")
        for name, mode in (("shut/writable", 0o666), ("read-only", 0o444), ("shut", 0o555), ("", 0o777)):
            if not os.path.isdir(f"{folder}/{name}"):
                modfs.write_text(f"{folder}/{name}", "old")
            os.chmod(f"{folder}/{name}", mode)
        assert run_python(code, folder).split() == ["True"] * 3
        assert [modfs.read_text(f"{folder}/{name}") for name in ("shut/writable", "read-only")] == [
            "new",
            "old",
        ]


def test_a_full_disk_leaves_the_old_content(tmp_path, staging, monkeypatch):
    def full(descriptor, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (path := tmp_path / "f").write_text("old")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"No space.*{path}"):
        patch.setattr(os, "write", full)
        modfs.write_text(path, "new")
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["f"])


def test_a_reader_follows_a_growing_log(tmp_path):
    with modfs.open(tmp_path / "log", "a", buffering=1) as log, modfs.open(tmp_path / "log") as reader:
        for line in ("one\n", "two\n"):
            log.write(line)
            assert reader.read() == line


def test_an_append_in_place_keeps_its_bytes_after_an_exception(tmp_path):
    with pytest.raises(KeyError), modfs.open(tmp_path / "log", "a") as log:
        log.write("last words")
        raise KeyError
    modfs.open(tmp_path / "log", "a").write(", dropped")
    assert (tmp_path / "log").read_text() == "last words, dropped"


def test_plus_modes_and_seeking_writers(tmp_path):
    with modfs.open(path := tmp_path / "f", "wb") as file:
        file.write(b"....tail")
        file.seek(0)
        file.write(b"head")
    with modfs.open(path, "r+b") as file:
        file.write(b"H")
        assert (file.read_at(0, 4), file.read(), file.info.size) == (b"Head", b"eadtail", 8)


def test_if_version_holds_among_processes(tmp_path):
    code = """
        import modfs, sys
        done = 0
        while done < 25:
            with modfs.open(sys.argv[1]) as file: count, version = int(file.read()), file.info.version
            try: modfs.write_text(sys.argv[1], f"{count + 1:04}", if_version=version); done += 1
            except modfs.FileChangedError: pass
    """
    (path := tmp_path / "counter").write_text("0000")
    race(3, lambda _: run_python(code, path))
    assert path.read_text() == "0075"


def test_a_conditional_append(tmp_path):
    version = modfs.write_text(path := tmp_path / "f", "a").version
    with modfs.open(path, "a", if_version=version) as file:
        file.write("b")
    with pytest.raises(modfs.FileChangedError):
        modfs.open(path, "a", if_version=version)
    assert path.read_text() == "ab"


@pytest.fixture
def linked(tmp_path):
    for name in ("tree/own", "outside/kept"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    (tmp_path / "tree/link").symlink_to("../outside")
    (tmp_path / "tree/loop").symlink_to(".")
    return tmp_path


def test_rmtree_follows_no_link(linked):
    for name in ("tree/link", "tree/link/"):
        with pytest.raises(NotADirectoryError, match="symbolic link"):
            modfs.rmtree(f"{linked}/{name}")
    (linked / "tree/broken").symlink_to("nowhere")
    modfs.rmtree(linked / "tree")
    assert modfs.glob(linked / "**/*") == [f"{linked}/outside", f"{linked}/outside/kept"]


def test_a_move_copies_what_is_behind_a_link_and_deletes_only_the_link(linked, mem):
    modfs.rename(linked / "tree", mem.root)
    assert modfs.read_text(mem.url("link/kept")) == (linked / "outside/kept").read_text()
    assert os.listdir(linked) == ["outside"]


def test_other_spellings_of_the_same_file_are_refused(linked):
    for alias in (
        f"file://{linked}/outside/kept",
        f"local://{linked}/outside/kept",
        linked / "tree/link/kept",
    ):
        for call in (modfs.copy, modfs.rename):
            with pytest.raises(OSError, match="same file"):
                call(linked / "outside/kept", alias)
    with pytest.raises(OSError, match="into itself"):
        modfs.copytree(linked / "outside", linked / "tree/link/inner")
    assert (linked / "outside/kept").read_text() == "outside/kept"


def test_a_move_between_file_systems(tmp_path, monkeypatch):
    def replace(source, target, real=os.replace):
        if os.path.dirname(source) != os.path.dirname(target):
            raise OSError(errno.EXDEV, "cross-device")
        real(source, target)

    (tmp_path / "a/d").mkdir(parents=True)
    (tmp_path / "a/d/script").touch(0o755)
    monkeypatch.setattr(os, "replace", replace)
    modfs.rename(tmp_path / "a/d", tmp_path / "d")
    assert (os.listdir(tmp_path / "a"), os.access(tmp_path / "d/script", os.X_OK)) == ([], True)


@pytest.mark.parametrize(("mode", "data"), [("a", "text"), ("ab", b"text")])
def test_an_append_dropped_in_a_cycle_is_kept(tmp_path, mode, data):
    cycle = [modfs.open(tmp_path / "f", mode)]
    cycle.append(cycle)
    cycle[0].write(data)
    del cycle
    gc.collect()
    assert (tmp_path / "f").read_text() == "text"


def test_after_sync_an_abort_and_a_rival_still_count(writable):
    url = writable.url("f")
    with writable.fs.open(url, "wb") as file:
        file.write(b"good")
        file.sync()
        file.write(bytes(100_000))
        file.abort()
    assert writable.fs.read_bytes(url) == b"good"
    with pytest.raises(modfs.FileChangedError), writable.fs.open(url, "wb") as file:
        file.sync()
        writable.fs.write_bytes(url, b"rival")
        file.write(b"mine")
    assert writable.fs.read_bytes(url) == b"rival"


def test_a_condition_never_truncates_in_place(tmp_path):
    version = modfs.write_text(tmp_path / "f", "precious").version
    with open(tmp_path / "f") as held, pytest.raises(io.UnsupportedOperation):
        modfs.open(f"/dev/fd/{held.fileno()}", "a", if_version=version)
    assert (tmp_path / "f").read_text() == "precious"


@pytest.mark.parametrize("slash", ["", "/"])
def test_walk_is_the_standard_librarys_but_sorted(tmp_path, slash):
    for name in ("b/x", "a/deep/y", "pruned/z", "gone/z"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for name, target in {"to_b": "b", "dangling": "no", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)

    def visit(walk):
        (tmp_path / "gone").mkdir(exist_ok=True)
        for folder, folders, files in walk(f"{tmp_path}{slash}"):
            folders[:] = sorted(set(folders) - {"pruned"})
            shutil.rmtree(tmp_path / "gone", ignore_errors=True)
            yield folder, folders.copy(), sorted(files)

    assert list(visit(modfs.walk)) == list(visit(os.walk))
    assert next(modfs.walk(tmp_path))[1:] == (["a", "b", "pruned", "to_b"], ["dangling", "loop"])


@contextlib.contextmanager
def piped():
    reader, writer = os.pipe()
    got = []
    with open(reader, "rb") as source:
        thread = threading.Thread(target=lambda: got.append(source.read()))
        thread.start()
        try:
            yield f"/dev/fd/{writer}", got
        finally:
            os.close(writer)
            thread.join()


def test_a_copy_into_a_pipe_is_not_restarted_after_a_mismatch(gs, pauses):
    url = gs.seeded("f", noise(20 * MIB))
    gs.server.inject(faults.flip_bit, when=is_download)
    with piped() as (path, got), pytest.raises(OSError, match="already been written"):
        gs.fs.copy(url, path)
    assert len(got[0]) <= 20 * MIB


def test_copy_of_a_growing_log_into_a_pipe(tmp_path):
    log, data = tmp_path / "log", noise(3 * MIB)
    log.write_bytes(data)
    reader, writer = os.pipe()

    def drain():
        with open(reader, "rb") as source:
            first = source.read(1)
            with log.open("ab") as file:
                file.write(b"more")
            return first + source.read()

    with ThreadPoolExecutor(1) as pool:
        got = pool.submit(drain)
        try:
            modfs.copy(log, f"/dev/fd/{writer}")
        finally:
            os.close(writer)
    size = len(got.result())
    assert size in (len(data), len(data) + 4)


def test_after_sync_a_writer_can_only_append(tmp_path):
    with modfs.open(tmp_path / "f", "wb") as file:
        file.write(b"published")
        file.sync()
        file.write(b", and more")
        file.flush()
        for call in (file.seek, file.truncate):
            with pytest.raises(io.UnsupportedOperation):
                call(0)
    assert (tmp_path / "f").read_bytes() == b"published, and more"


def test_abort_after_sync_keeps_anothers_append(tmp_path):
    file = modfs.open(tmp_path / "f", "wb")
    file.write(b"one\n")
    file.sync()
    file.write(b"two\n")
    file.flush()
    with modfs.open(tmp_path / "f", "ab") as other:
        other.write(b"other\n")
    file.abort()
    assert b"other\n" in (tmp_path / "f").read_bytes()


def test_exclusive_local_rename_loses_no_concurrent_write(tmp_path, monkeypatch):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    source, target, link = tmp_path / "in/f", tmp_path / "out/f", os.link
    source.write_bytes(b"old")

    def link_then_another_writer(*args, **options):
        link(*args, **options)
        monkeypatch.setattr(os, "link", link)
        (tmp_path / "new").write_bytes(b"new")
        os.replace(tmp_path / "new", source)

    monkeypatch.setattr(os, "link", link_then_another_writer)
    modfs.rename(source, target, overwrite=False)
    assert (source.read_bytes(), target.read_bytes()) == (b"new", b"old")


def test_exclusive_local_renames_of_one_source_leave_one_target(tmp_path):
    fs, doubled = modfs.FileSystem(), 0
    for name in "sab":
        (tmp_path / name).mkdir()
    barrier = threading.Barrier(2)

    def claim(folder, name):
        barrier.wait()
        with contextlib.suppress(FileNotFoundError):
            fs.rename(tmp_path / "s" / name, tmp_path / folder / name, overwrite=False)

    with ThreadPoolExecutor(2) as pool:
        for name in map(str, range(200)):
            (tmp_path / "s" / name).write_bytes(b"job")
            list(pool.map(claim, "ab", [name] * 2))
            doubled += (tmp_path / "a" / name).exists() and (tmp_path / "b" / name).exists()
    assert doubled == 0


@pytest.fixture
def two_disks(tmp_path, monkeypatch):
    replace = os.replace

    def across(source, target):
        if ("/disk1/" in os.fspath(source)) != ("/disk1/" in os.fspath(target)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, target)

    monkeypatch.setattr(os, "replace", across)
    for name in ("disk1", "disk2"):
        (tmp_path / name).mkdir()
    before = os.umask(0o022)
    yield tmp_path / "disk1", tmp_path / "disk2"
    os.umask(before)


@pytest.mark.parametrize("case", ["over_a_file", "folder", "group_writable"])
def test_rename_across_disks_keeps_permissions(two_disks, case):
    source, target = (disk / "x" for disk in two_disks)
    mode = {"over_a_file": 0o600, "folder": 0o700, "group_writable": 0o664}[case]
    if case == "folder":
        source.mkdir()
        (source / "key").write_bytes(b"secret")
    else:
        source.write_bytes(b"secret")
    if case == "over_a_file":
        target.write_bytes(b"old")
    source.chmod(mode)
    modfs.rename(source, target)
    assert oct(stat.S_IMODE(target.stat().st_mode)) == oct(mode)


def test_copy_of_a_large_file_that_tells_no_size(tmp_path):
    maps = [mmap.mmap(-1, 4096) for _ in range(4000)]
    with open("/proc/self/smaps", "rb") as file:
        size = len(file.read())
    modfs.copy("/proc/self/smaps", tmp_path / "f")
    for each in maps:
        each.close()
    assert (tmp_path / "f").stat().st_size > size * 0.9


def test_an_executor_copies_the_same_folder(tmp_path):
    for folder, data in (("real/data", b"right"), ("data", b"WRONG")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "f").write_bytes(data)
    (tmp_path / "real/run").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real/run")
    modfs.copytree(f"{tmp_path}/link/../data", tmp_path / "plain")
    with ThreadPoolExecutor(1) as pool:
        modfs.copytree(f"{tmp_path}/link/../data", tmp_path / "out", executor=pool)
    assert [(tmp_path / name / "f").read_bytes() for name in ("plain", "out")] == [b"right"] * 2


async def test_a_cancelled_rmtree_stops_within_a_few_files(tmp_path, monkeypatch):
    for number in range(2000):
        (tmp_path / str(number)).touch()
    reached, go_on, count = threading.Event(), threading.Event(), itertools.count()

    def unlink(path, real=os.unlink):
        if next(count) >= 500:
            reached.set()
            go_on.wait(30)
        real(path)

    monkeypatch.setattr(os, "unlink", unlink)
    task = asyncio.ensure_future(modfs.aio.rmtree(tmp_path))
    await asyncio.to_thread(reached.wait, 30)
    task.cancel()
    await asyncio.wait([task])
    await asyncio.to_thread(eventually, lambda: all(each._is_cancelled for each in loop.get().tasks.copy()))
    go_on.set()
    await asyncio.to_thread(eventually, lambda: not loop.get().tasks)
    assert len(os.listdir(tmp_path)) >= 2000 - 500 - 8 * 16
