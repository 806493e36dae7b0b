"""modfs under asyncio."""

import asyncio
import threading

import pytest

import modfs
from support import MIB, eventually, is_download, is_part, noise, race, starts_at


def test_aio_has_the_functions_of_modfs():
    functions = {name for name in modfs.aio.__all__ if callable(getattr(modfs, name))}
    assert functions == set(modfs.aio.__all__) > {"open", "read_bytes", "write_bytes", "glob", "sync"}


async def test_a_round_trip(writable):
    aio, url = writable.fs.aio, writable.url("f")
    async with aio.open(url, "w") as file:
        await file.writelines(["one\n", "two\n", "three"])
    async with aio.open(url) as file:
        assert await file.readline() == "one\n"
        assert [line async for line in file] == ["two\n", "three"]
    async with aio.open(url, "rb") as file:
        assert (await file.readline(), await file.tell(), await file.read(2)) == (b"one\n", 4, b"tw")
        assert (await file.seek(-2, 2), await file.read(), await file.read_at(1, 2)) == (11, b"ee", b"ne")
    assert [info.name async for info in aio.scandir(writable.url(""))] == ["f"]
    assert await aio.glob(writable.url("*")) == [url]
    await aio.remove(url)
    with pytest.raises(FileNotFoundError):
        await aio.read_bytes(url)


async def test_it_shares_the_cache_with_the_blocking_calls(gs):
    assert gs.fs.read_bytes(url := gs.seeded("f", b"data")) == await gs.fs.aio.read_bytes(url) == b"data"
    assert (gs.requests, gs.fetched) == (2, 4)


async def test_calls_overlap_without_a_thread_each(gs):
    urls, together = [gs.seeded(f"{n}", b"%d" % n) for n in range(40)], threading.Barrier(40, timeout=30)
    gs.server.inject(lambda request, handle: (together.wait(), handle(request))[1], times=40)
    loop, executors = asyncio.get_running_loop(), []
    loop.run_in_executor = lambda *args: executors.append(args)
    assert await asyncio.gather(*map(gs.fs.aio.read_bytes, urls)) == [b"%d" % n for n in range(40)]
    del loop.run_in_executor
    assert not executors


async def test_the_loop_runs_while_a_call_waits(gs):
    arrived, go_on = threading.Event(), threading.Event()
    gs.server.inject(lambda r, handle: (arrived.set(), go_on.wait(30), handle(r))[2], when=is_download)
    reading = asyncio.ensure_future(gs.fs.aio.read_bytes(gs.seeded("f", b"data")))
    assert await asyncio.to_thread(arrived.wait, 30)
    assert not reading.done()
    go_on.set()
    assert await reading == b"data"


def test_several_loops_share_an_instance(gs):
    url = gs.seeded("f", noise(MIB))
    aio = gs.fs.aio
    assert race(4, lambda _: asyncio.run(aio.read_bytes(url))) == [noise(MIB)] * 4


@pytest.mark.filterwarnings("ignore:.* is not written, because CancelledError")
@pytest.mark.parametrize("door", ["handle", "write_bytes"])
async def test_a_cancelled_write_publishes_nothing(gs, door):
    url, arrived, go_on = gs.seeded("f", b"old"), threading.Event(), threading.Event()
    gs.server.inject(lambda r, handle: (arrived.set(), go_on.wait(30), handle(r))[2], when=is_part)

    async def write():
        async with gs.fs.aio.open(url, "wb") as file:
            await file.write(noise(20 * MIB))
            await asyncio.Event().wait()

    task = asyncio.ensure_future(write() if door == "handle" else gs.fs.aio.write_bytes(url, noise(20 * MIB)))
    assert await asyncio.to_thread(arrived.wait, 30)
    task.cancel()
    await asyncio.sleep(0)
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.to_thread(eventually, lambda: not gs.unfinished())
    assert gs.filesystem().read_bytes(url) == b"old"


def test_async_write_after_iteration(tmp_path):
    (path := tmp_path / "f").write_bytes(b"one\ntwo\nsix\n")

    async def main():
        async with modfs.aio.open(str(path), "r+b") as file:
            await anext(file)
            assert await file.tell() == 4
            await file.write(b"TWO\n")

    asyncio.run(main())
    assert path.read_bytes() == b"one\nTWO\nsix\n"


@pytest.mark.parametrize("read", [anext, lambda file: file.read(10_000)], ids=["lines", "read"])
def test_a_cancelled_read_skips_no_bytes(gs, read):
    data = b"".join(b"%099d\n" % number for number in range(20_000))
    url, release = gs.seeded("f", data), threading.Event()

    async def main():
        loop, got = asyncio.get_running_loop(), bytearray()

        def stall(request, handle):
            loop.call_soon_threadsafe(reading.cancel)
            release.wait(30)
            return handle(request)

        async def read_all():
            while True:
                got.extend(await read(file))

        gs.server.inject(stall, when=lambda request: is_download(request) and not starts_at(0)(request))
        # Without prefetch, the request that stalls is the reader's own.
        async with gs.filesystem(prefetch=False).aio.open(url, "rb") as file:
            reading = asyncio.create_task(read_all())
            with pytest.raises(asyncio.CancelledError):
                await reading
            release.set()
            with pytest.raises(OSError, match="position unknown"):
                await read(file)
            await file.seek(len(got))
            return got + await file.read()

    assert asyncio.run(main()) == data
