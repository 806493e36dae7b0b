"""A handle that streams a whole file verifies its checksum."""

import pytest

from support import KIB, MIB, is_download, noise


def damaged_at(offset):
    def damage(request, handle):
        reply = handle(request)
        at = offset - int(request.headers["range"][6:].partition("-")[0])
        if 0 <= at < len(reply.body):
            reply.body = bytes(reply.body[:at]) + bytes([reply.body[at] ^ 1]) + bytes(reply.body[at + 1 :])
        return reply

    return damage


STREAMS = {
    "small reads": lambda file: b"".join(iter(lambda: file.read(5000), b"")),
    "large reads": lambda file: b"".join(iter(lambda: file.read(MIB), b"")),
    "lines": lambda file: b"".join(file),
    "header, then the rest": lambda file: file.read(10) + file.read(),
    "read_at": lambda file: b"".join(file.read_at(at, 70_000) for at in range(0, file.info.size, 70_000)),
    "with steps back": lambda file: (file.read(50_000), file.seek(9), file.read(30_000), file.read())[0],
}


@pytest.mark.parametrize("size", [100 * KIB, 2 * MIB])
@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("scheme", ["gs", "minio", "az"])
def test_a_handle_that_streams_a_damaged_file_raises_at_its_end(request, scheme, stream, size):
    store = request.getfixturevalue(scheme)
    store.fs.write_bytes(url := store.url("f"), noise(size))
    store.server.inject(damaged_at(size // 2), when=is_download, times=999)
    with store.fs.open(url, "rb") as file:
        with pytest.raises(OSError, match="checksum"):
            STREAMS[stream](file)
        with pytest.raises(OSError, match="checksum"):  # and never a clean end of file
            file.seek(size - 1), file.read(1)
    store.server.heal()
    with store.fs.open(url, "rb") as file:
        assert STREAMS["small reads"](file) == noise(size)


def test_reading_only_a_header_asks_for_no_checksum(minio):
    with minio.fs.open(minio.seeded("f", noise(2 * MIB)), "rb") as file:
        assert (file.read(100), minio.requests) == (noise(2 * MIB)[:100], 1)
