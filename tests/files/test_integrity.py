"""Checksums, sources that move, links, lost replies, and what a rewrite must keep."""

import dataclasses
import errno
import functools
import gzip
import hashlib
import io
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import google_crc32c
import pytest

import modfs
from conftest import one_of
from modfs._blocks.ram import Extent, slices
from modfs.plugin import BufferedUpload, Download, Info, Ops, Plugin, Traits, TransientError
from modfs_conformance._servers import faults
from modfs_plugins.s3 import changes
from support import MIB, is_commit, is_download, is_part, noise

checked = one_of("checked", "gs", "minio")
ALWAYS = float("inf")
SIZES = pytest.mark.parametrize("size", [5000, 11 * MIB], ids=["small", "large"])


def written(store, size):
    store.filesystem().write_bytes(store.url("f"), noise(size))
    store.server.log.clear()
    return store.url("f")


@SIZES
def test_checksums_are_reported_for_the_whole_object(checked, size):
    url, crc = written(checked, size), f"{google_crc32c.value(noise(size)):08x}"
    assert checked.fs.stat(url).checksums["crc32c"] == crc


def test_an_etag_or_a_checksum_of_parts_is_no_checksum(minio):
    url = minio.seeded("f", b"data")
    for kind, value in (("COMPOSITE", "AAAAAA=="), (None, "AAAAAA==-2"), (None, None)):
        minio.server.inject(faults.with_headers(x_amz_checksum_crc32=value, x_amz_checksum_type=kind))
        info = minio.filesystem().stat(url)
        assert (info.version, info.checksums) == (hashlib.md5(b"data").hexdigest(), {})


WHOLE_READS = {
    "read_bytes": lambda fs, url, folder: fs.read_bytes(url),
    "read_many": lambda fs, url, folder: next(fs.read_many([url])),
    "handle": lambda fs, url, folder: fs.open(url, "rb").read(),
    "fsspec": lambda fs, url, folder: fs.as_fsspec().cat_file(url),
    "copy": lambda fs, url, folder: fs.copy(url, folder / "f") or (folder / "f").read_bytes(),
    "rename": lambda fs, url, folder: fs.rename(url, folder / "f") or (folder / "f").read_bytes(),
}


@SIZES
@pytest.mark.parametrize("door", WHOLE_READS)
def test_a_flipped_bit_is_retried_then_raised_and_kept_nowhere(checked, tmp_path, pauses, size, door):
    url, fs = (
        written(checked, size),
        checked.filesystem(disk_cache=tmp_path / "cache" if size > MIB else None),
    )
    (tmp_path / "f").write_bytes(b"old")
    checked.server.inject(faults.flip_bit, when=is_download, times=ALWAYS)
    with pytest.raises(OSError, match="checksum") as caught:
        WHOLE_READS[door](fs, url, tmp_path)
    assert (caught.value.errno, caught.value.filename, fs.stats()["cached_bytes"]) == (errno.EBADMSG, url, 0)
    assert ((tmp_path / "f").read_bytes(), checked.keys(), list(tmp_path.rglob("*.seg"))) == (
        b"old",
        ["f"],
        [],
    )
    checked.server.heal()
    checked.server.inject(faults.flip_bit, when=is_download)
    assert WHOLE_READS[door](fs, url, tmp_path) == noise(size)


@SIZES
def test_an_upload_that_is_damaged_on_its_way_is_sent_again_or_fails(checked, size, pauses):
    for name in ("before the store has shown what it checks", "after"):
        checked.server.inject(faults.flip_sent_bit, when=lambda request: len(request.body) > 4000)
        checked.fs.write_bytes(checked.url(name), noise(size))
        assert (checked.server.heal(), checked.fs.read_bytes(checked.url(name))) == (0, noise(size))


def test_a_store_that_refuses_crcs_gets_md5s(s3):
    refusal = faults.status(
        400, b"<Error><Code>InvalidArgument</Code><Message>Unsupported checksum</Message></Error>"
    )
    s3.server.inject(refusal, when=lambda r: r.method != "GET" and "checksum" in str(r.headers), times=ALWAYS)
    for size in (10, 9 * MIB):
        s3.fs.write_bytes(s3.url("f"), noise(size))
    assert [request.status for request in s3.server.log].count(400) == 1
    assert all("content-md5" in request.headers for request in s3.server.log if request.method == "PUT")


def test_a_range_under_status_200_is_a_range(remote, tmp_path):
    url = remote.seeded("f", noise(3 * MIB))
    remote.server.inject(faults.range_as_200, times=ALWAYS)
    with remote.fs.open(url, "rb") as file:
        assert (file.read_at(MIB, 9), file.read()) == (noise(3 * MIB)[MIB:][:9], noise(3 * MIB))


def test_a_rename_keeps_its_source_if_the_servers_copy_differs(s3):
    def then_cut_it(request, handle):
        return (handle(request), s3.put("b", b"da"))[0]

    url = s3.seeded("a", b"data")
    s3.server.inject(then_cut_it, when=lambda request: "x-amz-copy-source" in request.headers)
    with pytest.raises(OSError, match="is kept"):
        s3.fs.rename(url, s3.url("b"))
    assert s3.fs.read_bytes(url) == b"data"


def test_an_append_replaces_nothing_after_a_damaged_download(minio):
    url = written(minio, 5000)
    minio.server.inject(faults.flip_bit, when=is_download, times=ALWAYS)
    with pytest.raises(OSError, match="checksum"), minio.fs.open(url, "ab") as file:
        file.write(b"more")
    assert not any(map(is_commit, minio.server.log))


def test_a_commit_that_reports_another_size_is_an_error():
    ops = Ops(stat=print, read=print, create=lambda path, request: BufferedUpload(lambda data: Info(size=3)))
    modfs.register(Plugin(scheme="toy", ops=ops))
    with pytest.raises(OSError, match="3 bytes where 4"):
        modfs.write_bytes("toy://f", b"data")


@pytest.mark.parametrize(
    ("mode", "expected"), [("r+b", b"b" * 20 * MIB), ("ab", b"a" * 20 * MIB)], ids=["edit", "log"]
)
def test_a_local_file_that_changes_during_its_upload(gs, tmp_path, mode, expected):
    def change(request, handle):
        with open(tmp_path / "f", mode) as file:
            file.write(b"b" * 20 * MIB)
        return handle(request)

    (tmp_path / "f").write_bytes(b"a" * 20 * MIB)
    gs.server.inject(change, when=lambda request: request.method == "POST")
    gs.fs.copy(tmp_path / "f", gs.url("f"))
    assert gs.fs.read_bytes(gs.url("f")) == expected


@pytest.mark.parametrize("other", ["outside", "target/other"])
def test_a_move_or_a_tree_replaces_a_link_and_spares_what_it_leads_to(mem, tmp_path, other):
    (tmp_path / "target").mkdir()
    (tmp_path / other).write_text("precious")
    calls = [
        lambda: modfs.sync(mem.root, tmp_path / "target"),
        lambda: modfs.rename(mem.url("f"), tmp_path / "target/f"),
    ]
    for call in [lambda: modfs.copytree(mem.root, tmp_path / "target")][: other != "outside"] + calls:
        modfs.write_text(mem.url("f"), "new")
        (link := tmp_path / "target/f").symlink_to(tmp_path / other)
        call()
        assert (link.is_symlink(), link.read_text(), (tmp_path / other).read_text()) == (
            False,
            "new",
            "precious",
        )
        link.unlink()


def test_a_first_append_in_doubt_is_not_called_a_conflict(cloud, pauses):
    cloud.server.inject(
        lambda r, handle: (faults.lose_reply(r, handle), cloud.put("f", b"mine, theirs"))[0], when=is_commit
    )
    with pytest.raises(OSError, match="no reply") as caught, cloud.fs.open(cloud.url("f"), "ab") as file:
        file.write(b"mine")
    assert type(caught.value) is OSError


def test_a_write_is_recognised_although_its_metadata_was_added_to(gs, pauses):
    def then_label_it(request, handle):
        reply = faults.lose_reply(request, handle)
        gs.server.buckets["bucket"].blobs["f"].resource["metadata"]["scanned"] = "yes"
        return reply

    gs.server.inject(then_label_it, when=is_commit)
    with gs.fs.open(gs.url("f"), "xb") as file:
        file.write(b"mine")
    assert file.info.metadata == {"scanned": "yes"}


def test_a_cut_final_reply_of_a_resumable_upload(gs, pauses):
    gs.server.inject(faults.cut, when=is_commit)
    with gs.fs.open(gs.url("f"), "xb") as file:
        file.write(noise(9 * MIB))
    assert (gs.server.heal(), file.info.size, gs.fs.read_bytes(gs.url("f"))) == (0, 9 * MIB, noise(9 * MIB))


@pytest.mark.parametrize(("theirs", "kind"), [(b"other", FileExistsError), (b"mine", OSError)])
def test_mode_x_after_a_passing_failure_in_anothers_plugin(pauses, theirs, kind):
    errors, info = [FileExistsError(), TransientError("503")], Info(size=len(theirs))

    def put(data):
        raise errors.pop()

    ops = Ops(
        stat=lambda path: info, read=lambda path, request: Download(info=info, body=theirs[: request.length]),
        create=lambda path, request: BufferedUpload(put), traits=Traits(exclusive_create=True),
    )  # fmt: skip
    modfs.register(Plugin(scheme="toy", ops=ops))
    with pytest.raises(OSError) as caught, modfs.open("toy://f", "xb") as file:
        file.write(b"mine")
    assert isinstance(caught.value, FileExistsError) == (kind is FileExistsError)
    assert modfs.Path("toy://data.csv").parts == ("toy://", "data.csv")


def append(fs, url):
    with fs.open(url, "ab") as file:
        file.write(b"more")
    return url


REWRITES = {
    "append": append,
    "copy": lambda fs, url: fs.copy(url, url + "2") or url + "2",
    "exclusive rename": lambda fs, url: fs.rename(url, url + "2", overwrite=False) or url + "2",
    "tree": lambda fs, url: fs.copytree(url[:-2], url[:-2] + "2") or url[:-2] + "2/f",
}
PROPERTIES = {
    "cache_control": "max-age=60",
    "content_disposition": 'attachment; filename="report.txt"',
    "content_language": "de",
    "storage_class": "STANDARD_IA",
    "kms_key": "my-key",
}


@pytest.mark.parametrize("size", [10, 21 * MIB], ids=["small", "large"])
@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("scheme", ["gs", "s3", "mem"])
def test_a_rewrite_keeps_all_that_the_object_had(request, monkeypatch, scheme, rewrite, size):
    monkeypatch.setattr(changes, "COPY_PART_SIZE", 5 * MIB)
    store = request.getfixturevalue(scheme)
    fs, tags = store.fs, {"TagSet": [{"Key": "team", "Value": "a b"}]}
    fs.write_bytes(
        store.url("d/f"), bytes(size), content_type="a/b", metadata={"k": "v"}, properties=PROPERTIES
    )
    if scheme == "s3":
        store.client.put_object_tagging(Bucket=store.bucket, Key="d/f", Tagging=tags)
        # Under a KMS key an ETag is no MD5, and a copy gets another. moto does not imitate that.
        other_etag = lambda r, handle: dataclasses.replace(  # noqa: E731
            reply := handle(r), body=re.sub(rb"(<ETag>\D*?)[0-9a-f]{32}", rb"\g<1>" + b"0" * 32, reply.body)
        )
        store.server.inject(other_etag, when=lambda r: "x-amz-copy-source" in r.headers and not is_part(r))
    info = fs.stat(url := REWRITES[rewrite](fs, store.url("d/f")))
    assert (info.content_type, info.metadata, info.size) == (
        "a/b",
        {"k": "v"},
        size + 4 * (rewrite == "append"),
    )
    assert PROPERTIES.items() <= info.properties.items()
    if scheme == "s3":
        found = store.client.get_object_tagging(Bucket=store.bucket, Key=url.split("/", 3)[3])
        assert found["TagSet"] == tags["TagSet"]


def test_the_parts_of_an_append_or_of_a_known_size_are_equal(minio, tune):
    def sizes():
        parts = sorted(
            (
                r
                for r in minio.server.log
                if is_part(r) and (r.headers["content-length"] != "0" or "x-amz-copy-source" in r.headers)
            ),
            key=lambda request: int(request.query["partNumber"]),
        )
        spans = (re.findall(r"\d+", part.headers.get("x-amz-copy-source-range", "")) for part in parts)
        found = [
            int(s[1]) + 1 - int(s[0]) if s else int(p.headers["content-length"])
            for s, p in zip(spans, parts, strict=True)
        ]
        minio.server.log.clear()
        return [size / MIB for size in found]

    tune(parts_per_doubling=2)
    minio.fs.write_bytes(url := minio.url("f"), noise(27 * MIB))
    assert sizes() == [8, 8, 8, 3]
    with minio.fs.open(url, "ab") as file:
        file.write(bytes(7 * MIB))
    assert (sizes(), minio.fs.read_bytes(url)) == ([8, 8, 8, 8, 2], noise(27 * MIB) + bytes(7 * MIB))


def test_a_directory_exists_while_another_thread_fails_to_open_it(gs):
    gs.put("d/f", b"")
    entered, gate = threading.Event(), threading.Event()
    gs.server.inject(lambda request, handle: (entered.set(), gate.wait(30), handle(request))[2])
    with ThreadPoolExecutor(2) as pool:
        opened = pool.submit(gs.fs.read_bytes, gs.url("d"))
        assert entered.wait(30)
        exists = pool.submit(gs.fs.exists, gs.url("d"))
        gate.set()
        assert (exists.result(), type(opened.exception())) == (True, IsADirectoryError)


@pytest.mark.parametrize("name", ["page?id=1.gz", "page#top.gz"])
def test_a_key_that_holds_a_url_is_not_redacted(gs, name):
    url = gs.seeded(f"crawl/https://u:p@example.com/{name}", gzip.compress(b"data"))
    assert (gs.fs.stat(url).name, gs.fs.read_text(url, compression="infer")) == (name, "data")
    with pytest.raises(FileNotFoundError) as caught:
        gs.fs.open(url + "x")
    assert caught.value.filename == url + "x"


def test_a_decoding_error_names_the_file(writable):
    writable.fs.write_bytes(url := writable.url("f"), b"line\n\xff")
    for kind, options in ((UnicodeDecodeError, {}), (gzip.BadGzipFile, {"compression": "gzip"})):
        with pytest.raises(kind, match=url):
            writable.fs.read_text(url, **options)
    if writable.scheme != "file":
        with pytest.raises(UnicodeDecodeError, match=url), writable.fs.open(url) as file:
            list(file)


def test_copytree_is_linear_in_depth(tmp_path, monkeypatch):
    def calls(depth):
        for level in range(depth):
            os.makedirs(folder := tmp_path / str(depth) / "/".join("d" * (level + 1)))
            (folder / "f").touch()
        counted = []

        def count(real, *args, **kwargs):
            counted.append(args)
            return real(*args, **kwargs)

        with monkeypatch.context() as patch:
            for name in ("stat", "lstat"):
                patch.setattr(os, name, functools.partial(count, getattr(os, name)))
            modfs.copytree(tmp_path / str(depth), tmp_path / f"{depth}-copy")
        return len(counted)

    assert calls(120) < 2.3 * calls(60)


def test_a_store_that_cannot_keep_a_property_refuses_it(writable):
    url = writable.url("f")
    with pytest.raises(ValueError, match="unknown property 'colour'"):
        writable.fs.write_bytes(url, b"", properties={"colour": "red"})
    if writable.scheme in ("file", "gs"):
        with pytest.raises(io.UnsupportedOperation, match="'encryption'"):
            writable.fs.open(url, "w", properties={"encryption": "AES256"})
        with pytest.raises(io.UnsupportedOperation, match="'encryption'"):
            writable.filesystem({"properties": {"encryption": "AES256"}}).write_bytes(url, b"")
    assert not writable.fs.exists(url)


def test_a_rename_refuses_a_marker_that_holds_data(gs):
    gs.put("d/x/", b"payload"), gs.put("d/f", b"data")
    with pytest.raises(OSError, match="holds data"):
        gs.fs.rename(gs.url("d"), gs.url("e"))
    assert gs.keys() == ["d/f", "d/x/"]


def test_extents_that_overlap_give_each_byte_once():
    extents = [Extent(None, 0, 4, False), Extent(None, 0, 8, False)]
    extents[0].data, extents[1].data = memoryview(b"0123"), memoryview(b"01234567")
    assert b"".join(slices(extents, 1, 7)[0]) == b"123456"


def test_another_bucket_keeps_its_own_key_and_class(s3):
    s3.client.create_bucket(Bucket=(other := s3.bucket + "2"))
    kept = {"kms_key": "k", "storage_class": "STANDARD_IA", "cache_control": "no-store"}
    s3.fs.write_bytes(s3.url("f"), b"data", properties=kept)
    s3.fs.copy(s3.url("f"), f"s3://{other}/f")
    assert s3.fs.stat(f"s3://{other}/f").properties == {"cache_control": "no-store"}


def test_a_store_may_refuse_to_show_checksums(s3):
    s3.server.inject(
        faults.status(400), when=lambda request: "x-amz-checksum-mode" in request.headers, times=9
    )
    assert (s3.fs.read_bytes(s3.seeded("a", b"a")), s3.fs.read_bytes(s3.seeded("b", b"b"))) == (b"a", b"b")
    assert len(s3.server.log) == 3


def damage_early(request, handle):
    reply = handle(request)
    body = bytearray(reply.body)
    body[12] ^= 0xFF
    return dataclasses.replace(reply, body=bytes(body))


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_reply_that_breaks_the_decompressor_is_not_kept(gs, tmp_path, tier):
    text = noise(100_000).hex()
    url = gs.seeded("f.gz", gzip.compress(text.encode()))
    fs = gs.filesystem(**({"disk_cache": str(tmp_path)} if tier == "disk" else {}))
    gs.server.inject(damage_early, when=is_download)
    assert fs.read_text(url, compression="gzip") == text
    assert sum(map(is_download, gs.server.log)) == 2
