"""Awkward web servers, TLS, proxies and secrets."""

import dataclasses
import gzip
import io
import logging
import select
import socket
import traceback
import zipfile

import pytest

import modfs
from modfs_conformance._servers import faults
from modfs_conformance._servers.base import Reply
from modfs_conformance._servers.web import WebServer
from support import MIB, noise, race, raw_server, read_head

DATA = noise(2 * MIB)
ALWAYS = float("inf")


def chunked(request, handle):
    return dataclasses.replace(handle(request), has_length=False)


def unknown_total(request, handle):
    reply = handle(request)
    if reply.status == 206:
        reply.headers["Content-Range"] = reply.headers["Content-Range"].partition("/")[0] + "/*"
    return reply


def short_ranges(request, handle):
    start = int(request.headers["range"][6:].partition("-")[0])
    stop = min(start + 99_999, int(request.headers["range"].partition("-")[2]))
    request.headers["range"] = f"bytes={start}-{stop}"
    return handle(request)


QUIRKS = {
    "ignores Range": faults.ignore_range,
    "no length": lambda request, handle: chunked(request, lambda r: faults.ignore_range(r, handle)),
    "chunked ranges": chunked,
    "unknown total": unknown_total,
    "short ranges": short_ranges,
    "no validator": faults.with_headers(etag=None),
    "weak validator": faults.with_headers(etag='W/"weak"'),
}


@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.parametrize("stat_first", [False, True])
def test_awkward_servers(http, quirk, stat_first):
    url = http.seeded("f", DATA)
    http.server.inject(QUIRKS[quirk], times=ALWAYS)
    if stat_first:
        assert http.fs.stat(url).size in (len(DATA), None)
    with http.fs.open(url, "rb") as file:
        file.seek(MIB + 100)
        assert (file.read(10), file.info.size) == (DATA[MIB + 100 : MIB + 110], len(DATA))
        file.seek(0)
        assert file.read() == DATA
    assert {request.method for request in http.server.log} == {"GET"}


def test_a_zip_on_a_server_with_no_ranges_is_downloaded_once(http):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("a", DATA)
    http.server.inject(faults.ignore_range, times=ALWAYS)
    with http.fs.open(http.seeded("f", packed.getvalue()), "rb") as file:
        assert zipfile.ZipFile(file).read("a") == DATA
    assert http.requests == 1


def test_a_spool_is_bounded_and_a_cut_one_starts_again(http, tune, pauses):
    url = http.seeded("f", DATA)
    http.server.inject(lambda request, handle: faults.cut(request, lambda r: QUIRKS["no length"](r, handle)))
    http.server.inject(QUIRKS["no length"], times=ALWAYS)
    assert http.fs.read_bytes(url) == DATA
    tune(spool_bytes=MIB, unranged_bytes=MIB)
    with pytest.raises(OSError, match="serves no ranges"):
        http.fs.read_bytes(url)


def test_without_a_strong_validator_handles_share_nothing(http):
    url = http.seeded("f", b"old")
    http.server.inject(QUIRKS["weak validator"], times=ALWAYS)
    assert http.fs.read_bytes(url) == b"old"
    http.put("f", b"new")
    assert (http.fs.read_bytes(url), http.fs.stats()["cached_bytes"]) == (b"new", 0)


def test_a_weak_validator_still_shows_a_change(http):
    http.server.inject(faults.with_headers(etag='W/"1"'), faults.with_headers(etag='W/"2"'))
    with http.fs.open(http.seeded("f", DATA), "rb") as file, pytest.raises(modfs.FileChangedError):
        file.read(1)
        file.read_at(MIB, 1)


def test_a_server_that_compresses_regardless(http):
    url = http.seeded("f", gzip.compress(DATA.hex().encode()), "gzip")
    http.server.inject(faults.ignore_range, times=ALWAYS)
    assert http.fs.read_text(url) == DATA.hex()
    assert http.server.log[0].headers["accept-encoding"] == "identity"


def test_urls_go_out_as_given(http):
    http.put("a/../b//c d", b"data")
    assert http.fs.read_bytes(http.url("a/../b//%63 d?x=%2F+y#fragment")) == b"data"
    assert http.server.log[0].target == "/a/../b//%63%20d?x=%2F+y"


def test_credentials_follow_a_redirect_only_within_the_origin(http):
    with WebServer() as elsewhere:
        elsewhere.put("f", b"data")
        http.server.inject(
            faults.status(302, Location="/b"), faults.status(307, Location=f"{elsewhere.url}/f")
        )
        fs = http.filesystem({"headers": {"X-Key": "secret"}})
        assert fs.read_bytes(http.url("a").replace("://", "://user:p%40ss@")) == b"data"
        sent = [
            (r.headers.get("authorization"), r.headers.get("x-key")) for r in http.server.log + elsewhere.log
        ]
    assert sent == [("Basic dXNlcjpwQHNz", "secret")] * 2 + [(None, None)]


@pytest.mark.parametrize(
    ("location", "message"), [("/f", "more than 20 times"), ("file:///etc/passwd", "other than")]
)
def test_bad_redirects(http, location, message):
    http.server.inject(faults.status(302, Location=location), times=ALWAYS)
    with pytest.raises(OSError, match=message):
        http.fs.read_bytes(http.url("f"))


def test_secrets_reach_no_log_message_or_repr(http, caplog, pauses):
    secret = "SEC" + "RET"
    url, fs = (
        f"{http.seeded('f', DATA)}?sig={secret}".replace("://", f"://u:{secret}@"),
        http.filesystem({"headers": {"K": secret}}),
    )
    with caplog.at_level(logging.DEBUG), fs.open(url) as file:
        shown = [repr(each) for each in (fs, file, file.buffer, file.info, fs.stat(url), modfs.Path(url))]
        for fault in (
            faults.status(403, secret.encode()),
            faults.status(503),
            faults.status(302, Location=url),
        ):
            http.server.heal()
            http.server.inject(fault, times=ALWAYS)
            with pytest.raises(OSError) as caught:
                fs.read_bytes(url, MIB)
            shown += traceback.format_exception(caught.value)
    assert "/f?***" in caplog.text
    assert secret not in caplog.text + "".join(shown)


@pytest.mark.parametrize("headers", [{"A": "b\r\nEvil: 1"}, {"A: b\r\nEvil": "1"}, {"A": "b\nEvil: 1"}])
def test_a_line_break_adds_no_header(http, headers):
    with pytest.raises(ValueError, match="line break"):
        http.filesystem({"headers": headers}).read_bytes(http.url("f"))
    assert http.requests == 0


def test_it_is_read_only(http):
    for call in (
        lambda url: http.fs.open(url, "a"),
        http.fs.remove,
        http.fs.mkdir,
        http.fs.listdir,
        http.fs.rmdir,
    ):
        with pytest.raises(io.UnsupportedOperation, match="http://"):
            call(http.url("f"))


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        (b"HTTP/1.0 200 OK\n\nuntil it closes", b"until it closes"),
        (b"HTTP/1.1 103 Early\r\n\r\nHTTP/1.1 200\r\ncontent-length:2\r\n\r\nok", b"ok"),
        (
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;x=y\r\na\r\n1\r\nb\r\n0\r\nT: 1\r\n\r\n",
            b"ab",
        ),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nab\r\n0\r\n\r\n", "chunked-encoding"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n", "before its reply was whole"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", "Content-Length"),
        (b"SSH-2.0\r\n\r\n", "libcurl refuses"),
        (b"HTTP/1.1 200 OK\r\nX: " + b"x" * 400_000, "bytes of headers"),
    ],
    ids=range(8),
)
def test_framing(pauses, reply, result):
    with raw_server(lambda handler: read_head(handler) and handler.request.sendall(reply)) as url:
        if isinstance(result, bytes):
            assert modfs.read_bytes(url) == result
        else:
            with pytest.raises(OSError, match=result):
                modfs.read_bytes(url)


def test_tls_verifies_the_authority_and_the_name(tls, monkeypatch):
    with WebServer(tls=tls) as server:
        server.put("f", DATA)
        assert race(8, lambda _: modfs.FileSystem().read_bytes(f"{server.url}/f") == DATA) == [True] * 8
        with pytest.raises(OSError, match="cannot trust localhost"):
            modfs.read_bytes(f"{server.url}/f".replace("127.0.0.1", "localhost"))
        monkeypatch.delenv("SSL_CERT_FILE")
        with pytest.raises(OSError, match="SSL_CERT_FILE"):
            modfs.read_bytes(f"{server.url}/f")


def test_tls_uploads_and_cut_bodies(gs_tls, pauses):
    gs_tls.fs.write_bytes(url := gs_tls.url("f"), noise(20 * MIB))
    gs_tls.server.inject(faults.cut, faults.reset, faults.cut)
    assert gs_tls.fs.read_bytes(url) == noise(20 * MIB)


def test_https_proxy_and_no_proxy(tls, no_proxies, monkeypatch):
    heads = []

    def tunnel(handler):
        heads.append(read_head(handler))
        port = int(heads[-1].split()[1].rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as far:
            handler.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            ends = {far: handler.request, handler.request: far}
            while data := (end := select.select(list(ends), [], [])[0][0]).recv(65536):
                ends[end].sendall(data)

    with WebServer(tls=tls) as server, raw_server(tunnel) as proxy:
        server.put("f", b"data")
        monkeypatch.setenv("HTTPS_PROXY", proxy.replace("://", "://u:p@"))
        assert modfs.FileSystem().read_bytes(f"{server.url}/f") == b"data"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert modfs.FileSystem().read_bytes(f"{server.url}/f") == b"data"
    assert [head.split()[0] for head in heads] == ["CONNECT"]
    assert "Proxy-Authorization: Basic dTpw" in heads[0]
    assert "proxy-authorization" not in server.log[0].headers


def test_http_proxy(http, no_proxies, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", http.server.url)
    http.server.inject(faults.status(200, b"data"))
    assert http.fs.read_bytes("http://127.0.0.1:1/f") == b"data"
    assert http.server.log[0].target == "http://127.0.0.1:1/f"


def test_only_the_final_reply_sets_cookies(http):
    def answer(handler):
        # A proxy's answer to CONNECT comes before the server's reply in the same way as this one does.
        read_head(handler)
        handler.request.sendall(
            b"HTTP/1.1 103 Early\r\nSet-Cookie: early=1; Path=/\r\n\r\n"
            b"HTTP/1.1 302 Found\r\nSet-Cookie: a=1; Path=/\r\nContent-Length: 0\r\n"
            b"Location: %b\r\n\r\n" % target.encode()
        )

    target = http.seeded("f", b"data")
    with raw_server(answer) as url:
        assert modfs.read_bytes(url) == b"data"
    assert http.server.log[0].headers["cookie"] == "a=1"


def test_cookies_from_redirects_are_sent_back_for_that_url_alone(http):
    def archive(request, handle):
        if request.path == "/login":
            cookies = (
                "a=1; Expires=Wed, 01 Jan 2099 00:00:00 GMT\r\nSet-Cookie: b=2\r\nSet-Cookie: c=3; Path=/else"
            )
            return faults.status(302, Set_Cookie=cookies, Location="/f")(request, handle)
        if request.headers.get("cookie") != "a=1; b=2":
            return faults.status(302, Location="/login")(request, handle)
        return handle(request)

    url = http.seeded("f", noise(2 * MIB))
    http.server.inject(archive, times=99)
    assert http.fs.read_bytes(url) == noise(2 * MIB)
    assert [request.path for request in http.server.log] == ["/f", "/login", "/f", "/f"]
    http.server.log.clear()
    http.fs.read_bytes(url + "?other", 0, 1)
    assert "cookie" not in http.server.log[0].headers


def test_redirect_to_another_file_with_the_same_etag(http):
    # nginx makes an ETag of the mtime in seconds and the size, so two such files share one.
    http.server._files.update(v1=(b"1111", {"ETag": '"5f-4"'}), v2=(b"2222", {"ETag": '"5f-4"'}))
    target = ["/v1"]
    http.server.inject(
        lambda request, handle: Reply(302, {"Location": target[0]}),
        when=lambda r: r.path == "/latest",
        times=99,
    )
    assert http.fs.read_bytes(http.url("latest")) == b"1111"
    target[0] = "/v2"
    assert http.fs.read_bytes(http.url("latest")) == b"2222"


def redirect(http, to):
    http.server.inject(
        lambda request, handle: Reply(302, {"Location": to()}), when=lambda r: r.path == "/latest", times=9999
    )


def test_redirect_that_differs_only_in_its_query(http):
    target = ["/get?id=1"]
    redirect(http, lambda: target[0])
    for number in "12":
        http.server._files["get"] = (number.encode() * 4, {"ETag": '"5f-4"'})
        target[0] = f"/get?id={number}"
        assert http.fs.read_bytes(http.url("latest")) == number.encode() * 4


def test_read_survives_an_expired_token_in_the_path(http):
    data, token = noise(40 * MIB), ["t1"]
    http.server._files.update({f"{name}/f": (data, {"ETag": '"5f-4"'}) for name in ("t1", "t2")})
    redirect(http, lambda: f"/{token[0]}/f")
    with http.fs.open(http.url("latest"), "rb") as file:
        assert file.read(10) == data[:10]
        token[0] = "t2"
        http.server.inject(faults.status(403), when=lambda r: r.path == "/t1/f", times=9999)
        file.seek(30 * MIB)
        assert file.read(10) == data[30 * MIB :][:10]
