import base64
import contextlib
import functools
import gc
import os
import shutil
import ssl
import sys
import tempfile
import uuid
from pathlib import Path

import fsspec
import pytest
import trustme
from fsspec.registry import _registry

# Python imports sitecustomize from there at start-up, which puts the guard in child processes too.
GUARD = str(Path(__file__).with_name("guard"))
SEARCH_PATH = [GUARD, str(Path(__file__).parent), str(Path(__file__).with_name("helpers"))]
sys.path[:0] = SEARCH_PATH
for name in list(os.environ):
    is_ours = name.startswith(("AWS_", "AZURE_", "GOOGLE_", "GCE_", "MODFS_", "STORAGE_EMULATOR"))
    if is_ours or name.lower().endswith("_proxy"):
        del os.environ[name]
# Hundreds of child processes would otherwise each compile all that they import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.update(
    # The guard cannot see native code, such as pyarrow's own clients, so send that to a closed port.
    http_proxy="http://127.0.0.1:9",
    https_proxy="http://127.0.0.1:9",
    no_proxy="127.0.0.1,localhost",
    GCE_METADATA_ROOT="127.0.0.1:9",
    CLOUD_STORAGE_EMULATOR_ENDPOINT="http://127.0.0.1:9",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # It would ask Google about each bucket, through gRPC.
    MODFS_CONFIG=os.devnull,
    CLOUDSDK_CONFIG=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ACCESS_KEY_ID="modfs-test",
    AWS_SECRET_ACCESS_KEY="modfs-test-secret",
    AWS_DEFAULT_REGION="us-east-1",
    MODFS_SQLITE_DATABASE=":memory:",
    PYTHONPATH=os.pathsep.join(SEARCH_PATH),
)

import loopback_only  # noqa: E402
import unhedged  # noqa: E402

import modfs  # noqa: E402
from azure_lake import Lake  # noqa: E402
from modfs._api import default  # noqa: E402
from modfs._cli.main import main  # noqa: E402
from modfs._integrations.stand_ins import AzureBlobFileSystem, GCSFileSystem, ModfsFileSystem, S3FileSystem  # noqa: E402
from modfs._model.tuning import TUNING  # noqa: E402
from modfs._runtime import tasks  # noqa: E402
from modfs._runtime.link import Link  # noqa: E402
from modfs._runtime.logs import relay  # noqa: E402
from modfs._store import freshness, retry  # noqa: E402
from modfs_conformance._servers.gcs import GcsServer  # noqa: E402
from modfs_conformance._servers.web import Relay, WebServer  # noqa: E402
from support import Store, boto_client, run_server  # noqa: E402


def pytest_collection_modifyitems(items):
    # The runs of the conformance suite take longest. If they came last, one worker would finish alone.
    items.sort(key=lambda item: item.path.parent.name != "conformance")


def pytest_collection_finish():
    gc.freeze()  # or each collection would go through all that pandas, Dask and the rest have loaded


@pytest.fixture(autouse=True, scope="session")
def own_cache_folder(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def isolated():
    default._instance.clear()
    for adapter in (ModfsFileSystem, S3FileSystem, GCSFileSystem, AzureBlobFileSystem):
        adapter.clear_instance_cache()
    registered = dict(_registry)
    yield
    _registry.clear()
    _registry.update(registered)
    refused, loopback_only.refused[:] = list(loopback_only.refused), []
    assert not refused, "something tried to leave this machine"


@pytest.fixture(autouse=True)
def no_hedges(monkeypatch, tune):
    """On a busy machine any reply may be late, and a second request for it would upset a count."""
    tune(**unhedged.NUMBERS)
    monkeypatch.setenv(unhedged.VARIABLE, "1")


@pytest.fixture
def children_hedge(no_hedges, monkeypatch):
    """Child processes hedge as they would for a user. This is for tests that count no requests."""
    monkeypatch.delenv(unhedged.VARIABLE)


@pytest.fixture
def steady_link(monkeypatch):
    """The network is not measured, so prefetch plans for a cloud's however fast the machine is.

    steady_link(bandwidth=...) fixes an estimate at another value.
    """
    for sample in ("replied", "received"):
        monkeypatch.setattr(Link, sample, lambda *_: None)

    def fix(**estimates):
        for name, value in estimates.items():
            assert hasattr(Link(), name)
            fixed = property(lambda _, value=value: value, lambda *_: None)
            monkeypatch.setattr(Link, name, fixed, raising=False)

    return fix


@pytest.fixture
def pauses(monkeypatch):
    """Retries take no time, and their pauses are noted."""
    taken = []
    monkeypatch.setattr(retry, "sleep", functools.partial(tasks.as_coroutine, taken.append))
    return taken


@pytest.fixture
def now(monkeypatch):
    """now[0] is the time by which trust expires. Each look at it takes a microsecond."""
    moment = [freshness.clock()]

    def clock():
        moment[0] += 1e-6
        return moment[0]

    monkeypatch.setattr(freshness, "clock", clock)
    return moment


@pytest.fixture
def stand_in():
    """Is fsspec.filesystem, with modfs in the place of the other libraries for one test."""
    modfs.replace_in_fsspec("s3", "gs", "az", "http", mimic=True)
    return fsspec.filesystem


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr("warnings.formatwarning", __import__("warnings").formatwarning)

    def run(*args, code=0):
        status = main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        assert status == code, err
        return (err if code else out).splitlines()

    return run


@pytest.fixture
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name)


@pytest.fixture
def tune(monkeypatch):
    """tune(name=value) changes tuning numbers for one test."""

    def change(**numbers):
        for name, value in numbers.items():
            assert hasattr(TUNING, name)
            monkeypatch.setitem(vars(TUNING), name, value)

    return change


@pytest.fixture(scope="session")
def moto_port():
    with run_server(
        lambda port: [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    ) as port:
        yield port


@pytest.fixture(scope="session")
def minio_port():
    if not shutil.which("minio"):
        pytest.skip("MinIO is not installed")
    # It syncs each object to the disk, which takes a sixth of its tests' time.
    has_room = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 8 << 30
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm" if has_room else None) as folder,
        run_server(
            lambda port: ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder],
            ready="/minio/health/cluster",
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
            MINIO_ROOT_USER=os.environ["AWS_ACCESS_KEY_ID"],
            MINIO_ROOT_PASSWORD=os.environ["AWS_SECRET_ACCESS_KEY"],
        ) as port,
    ):
        yield port


@contextlib.contextmanager
def gcs_store(tls=None):
    with (
        GcsServer("bucket", tls=tls) as server,
        Store("gs://bucket", server, {"endpoint": server.url, "anonymous": True}) as store,
    ):
        store.put = lambda name, data, encoding=None: server.put(f"bucket/{name}", data, encoding)
        store.keys = lambda: list(server.buckets["bucket"].names)
        store.unfinished = lambda: server.uploads.unfinished
        yield store


@pytest.fixture
def gs():
    with gcs_store() as store:
        yield store


@pytest.fixture
def tls(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return context


@pytest.fixture
def gs_tls(tls):
    with gcs_store(tls) as store:
        yield store


@contextlib.contextmanager
def s3_store(port):
    bucket, client = uuid.uuid4().hex, boto_client(port)
    client.create_bucket(Bucket=bucket)
    with Relay(port) as server, Store(f"s3://{bucket}", server, {"endpoint": server.url}) as store:
        store.client, store.bucket = client, bucket
        store.put = lambda name, data, encoding=None: client.put_object(
            Bucket=bucket, Key=name, Body=data, **({"ContentEncoding": encoding} if encoding else {})
        )
        store.keys = lambda: [
            item["Key"] for item in client.list_objects_v2(Bucket=bucket).get("Contents", [])
        ]

        def uploads():
            return {
                each["UploadId"] for each in client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
            }

        others = uploads()  # MinIO also lists those of other buckets
        store.unfinished = lambda: len(uploads() - others)
        yield store


@pytest.fixture
def s3(moto_port):
    with s3_store(moto_port) as store:
        yield store


@pytest.fixture
def minio(minio_port):
    with s3_store(minio_port) as store:
        yield store


AZURE_KEY = base64.b64encode(b"modfs-test-secret").decode()


@contextlib.contextmanager
def azurite(*flags):
    if not shutil.which("azurite-blob"):
        pytest.skip("Azurite is not installed")
    always = ["--inMemoryPersistence", "--disableTelemetry", "--silent", "--skipApiVersionCheck"]
    with run_server(
        lambda port: ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port, *always, *flags],
        AZURITE_ACCOUNTS=f"acct:{AZURE_KEY}",
    ) as port:
        yield port


@pytest.fixture(scope="session")
def azurite_port():
    with azurite() as port:
        yield port


def connection_string(url):
    return f"AccountName=acct;AccountKey={AZURE_KEY};BlobEndpoint={url}/acct"


@pytest.fixture
def az(azurite_port):
    from azure.storage.blob import ContainerClient, ContentSettings

    name, direct = uuid.uuid4().hex, connection_string(f"http://127.0.0.1:{azurite_port}")
    with (
        ContainerClient.from_connection_string(direct, name) as client,
        Relay(azurite_port) as server,
        Store(f"az://{name}", server, {"connection_string": connection_string(server.url)}) as store,
    ):
        client.create_container()
        store.client, store.bucket, store.direct = client, name, {"connection_string": direct}
        store.put = lambda name, data, encoding=None: client.upload_blob(
            name, data, overwrite=True, content_settings=ContentSettings(content_encoding=encoding)
        )
        store.keys = lambda: list(client.list_blob_names())
        yield store
        client.delete_container()


@pytest.fixture
def lake():
    with Lake() as server, Store("az://box", server, server.options) as store:
        store.put = lambda name, data, encoding=None: server.put(name, data)
        store.keys = lambda: sorted(server.entries)
        yield store


@pytest.fixture
def http():
    with WebServer() as server, Store(server.url, server, {}) as store:
        store.put = server.put
        yield store


@pytest.fixture
def file(tmp_path):
    (tmp_path / "root").mkdir()
    with Store(str(tmp_path / "root"), None, {}) as store:
        yield store


@pytest.fixture
def mem():
    with Store(f"mem://{uuid.uuid4().hex}", None, {}) as store:
        yield store


def one_of(name, *stores):
    return pytest.fixture(name=name, params=stores)(lambda request: request.getfixturevalue(request.param))


remote = one_of("remote", "gs", "s3", "http")
cloud = one_of("cloud", "gs", "s3", "minio")
writable = one_of("writable", "file", "mem", "gs", "s3")


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def caplog(caplog, monkeypatch):
    """modfs's threads log through a relay, which has to catch up before a test looks."""
    for name in ("text", "records", "messages"):
        read = getattr(type(caplog), name).fget
        monkeypatch.setattr(
            type(caplog), name, property(lambda self, read=read: (relay.flush(), read(self))[1])
        )
    return caplog
