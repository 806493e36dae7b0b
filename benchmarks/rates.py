"""Many small requests against nginx, so that the client's CPU sets the pace.

``store.py`` is written in Python and shares the cores with the client, which hides most of the difference
between clients. Here nginx stands in for S3, with the same 30 ms to the first byte, and with an ETag and a
CRC as S3 gives them. It needs the echo module, which comes with Debian's nginx-light.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hashlib
import shutil
import socket
import subprocess
import tempfile
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from clients import Client, in_flight, read_concurrently
from data import DATA, WRITTEN
from jobs import busy_thread, zarr_cube
from workloads import by_name

KEYS = [f"copies/{copy}/{i:04}.bin" for copy in range(10) for i in range(1000)]
PUTS = 5000
CONFIG = """
load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
daemon off; user root; pid {scratch}/pid; worker_rlimit_nofile 16384;
events {{ worker_connections 8192; }}
http {{
  access_log off; keepalive_requests 1000000; open_file_cache max=4096;
  client_body_temp_path {written}/.bodies; client_max_body_size 0;
  map_hash_max_size 65536; map_hash_bucket_size 128; etag off;
  map $request_method $place {{ PUT put; default get; }}
  map $uri $md5 {{ {md5s} }}
  map $uri $crc {{ {crcs} }}
  server {{
    listen 127.0.0.1:{port} {ssl} backlog=4096; {certificate}
    location /_ctl/ {{ return 200 "{{}}"; }}
    location /bench/ {{ echo_sleep 0.03; echo_exec /$place$uri; }}
    location /get/bench/ {{
      internal; alias {data}/; add_header ETag '"$md5"'; add_header x-amz-checksum-crc32 $crc;
    }}
    location /put/bench/ {{
      internal; alias {written}/; dav_methods PUT; create_full_put_path on;
      add_header ETag '"0-1"' always; add_header x-amz-checksum-crc32c $http_x_amz_checksum_crc32c always;
    }}
  }}
}}
"""


@contextlib.contextmanager
def nginx(certificate: str | None) -> Iterator[int]:
    """Yields the port."""
    WRITTEN.mkdir(exist_ok=True)
    chunks = [path.relative_to(DATA).as_posix() for path in DATA.glob("cube.zarr/**/*") if path.is_file()]
    md5s, crcs = [], []
    for key in ["done", *KEYS, *chunks]:
        data = (DATA / key).read_bytes()
        md5s.append(f"/get/bench/{key} {hashlib.md5(data).hexdigest()};")
        crcs.append(f"/get/bench/{key} {base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()};")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    tls = f"ssl_certificate {certificate}; ssl_certificate_key {certificate}; ssl_protocols TLSv1.3;"
    with tempfile.TemporaryDirectory() as scratch:
        config = CONFIG.format(
            scratch=scratch, data=DATA, written=WRITTEN, port=port, ssl="ssl" if certificate else "",
            certificate=tls if certificate else "", md5s="\n".join(md5s), crcs="\n".join(crcs),
        )  # fmt: skip
        Path(scratch, "conf").write_text(config)
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        with subprocess.Popen([program, "-e", f"{scratch}/errors", "-c", f"{scratch}/conf"]) as server:
            try:
                while not Path(scratch, "pid").exists():
                    if server.poll() is not None:
                        raise RuntimeError(Path(scratch, "errors").read_text())
                    time.sleep(0.05)
                yield port
            finally:
                server.terminate()
                shutil.rmtree(WRITTEN)


def _digest(contents: list[bytes]) -> int:
    return sum(zlib.crc32(data[-64:], number + len(data)) for number, data in enumerate(contents))


def rate_batch(client: Client) -> object:
    """10,000 files of 32 kB through the client's batch call."""
    return _digest(client.read_many(KEYS))


def rate_async(client: Client) -> object:
    """The same files from asyncio, 256 at a time."""
    return _digest(read_concurrently(client, KEYS, 256))


def rate_threads(client: Client) -> object:
    """The same files, one call each, from 128 threads."""
    with ThreadPoolExecutor(128) as pool:
        return _digest(list(pool.map(client.read, KEYS)))


def rate_beside_python(client: Client) -> object:
    """2,000 of the files through the batch call, while another thread runs Python."""
    with busy_thread():
        return _digest(client.read_many(KEYS[:2000]))


def rate_zarr(client: Client) -> object:
    """``zarr_cube``, from nginx."""
    return zarr_cube(client)


def _payload(number: int, start: bytes) -> bytes:
    return start + b"%08d" % number


def rate_put(client: Client) -> object:
    """5,000 files of 32 kB written from asyncio, 256 at a time."""
    start = (DATA / "small/0000.bin").read_bytes()
    asyncio.run(in_flight(lambda n: client.write_async(f"out/{n}.bin", _payload(n, start)), range(PUTS), 256))
    return None


def take_written() -> bool:
    """Says whether ``rate_put`` wrote all its files whole, and deletes them."""
    start, files = (DATA / "small/0000.bin").read_bytes(), [WRITTEN / f"out/{n}.bin" for n in range(PUTS)]
    is_right = all(file.exists() and file.read_bytes() == _payload(n, start) for n, file in enumerate(files))
    shutil.rmtree(WRITTEN / "out", ignore_errors=True)
    return is_right


RATES = by_name(rate_batch, rate_async, rate_threads, rate_beside_python, rate_zarr, rate_put)
