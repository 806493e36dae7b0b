"""URLs, settings, modes and ranges, good and bad."""

import contextlib
import errno
import glob
import io
import os
import pathlib
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import modfs
from modfs._model import urls
from modfs_conformance._servers.base import Reply, byte_range
from support import run_python

quick = settings(max_examples=200, derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "empty"),
        (pathlib.Path("gs://b/k"), "pathlib"),
        ("://x", "not a scheme"),
        (" gs://b/k", "not a scheme"),
        ("gs://", "needs a bucket"),
        ("gs:///k", "needs a bucket"),
        ("gs://b c/k", "not a bucket name"),
        ("s3://b c/k", "not an S3 bucket name"),
        ("file://host/x", "absolute"),
        ("http://127.0.0.1:port/x", "host and port"),
        ("http://127.0.0.1:1/a\r\nX: y", "line break"),
        ("mem://" + "a" * 40_000, "limit"),
    ],
    ids=range(12),
)
def test_malformed_urls(url, message):
    options = {
        "gs": {"endpoint": "http://127.0.0.1:1", "anonymous": True},
        "s3": {"endpoint": "http://127.0.0.1:1"},
    }
    with pytest.raises(ValueError, match=message):
        modfs.FileSystem(options=options).read_bytes(url)


def test_unknown_scheme_names_the_known_and_the_closest():
    with pytest.raises(modfs.UnknownSchemeError, match=r"Did you mean 'https'.*file, gs, http"):
        modfs.open("htps://example/x")


def test_missing_extras_name_what_to_install():
    code = """
        import sys; sys.modules.update({"botocore": None, "backports.zstd": None, "compression.zstd": None})
        import modfs
        for url in ("s3://b/k", "mem://a.zst"):
            try: modfs.open(url, compression="infer")
            except (modfs.PluginError, ImportError) as error: print(error)
    """
    first, second = run_python(code).splitlines()
    assert "modfs[s3]" in first
    assert "modfs[zstd]" in second


def test_file_urls_are_not_percent_decoded(tmp_path):
    (tmp_path / "a%20b#c").write_text("x")
    assert modfs.read_text(f"file://{tmp_path}/a%20b#c") == "x"
    assert modfs.glob(f"FILE://localhost{tmp_path}/*") == [f"file://{tmp_path}/a%20b#c"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"mode": "rw"}, ValueError),
        ({"mode": "wbt"}, ValueError),
        ({"mode": "wb", "encoding": "utf-8"}, ValueError),
        ({"mode": "w", "encoding": "nope"}, LookupError),
        ({"mode": "w+", "encoding": "nope"}, LookupError),
        ({"mode": "w", "newline": "x"}, ValueError),
        ({"mode": "w", "compression": "rar"}, ValueError),
        ({"mode": "w", "if_version": None}, ValueError),
        ({"mode": "r", "if_version": None}, ValueError),
        ({"mode": "w", "if_version": 3}, TypeError),
        ({"mode": "x", "if_version": "1"}, ValueError),
        ({"mode": "r", "metadata": {}}, ValueError),
        ({"mode": "w", "metadata": {"a": 1}}, TypeError),
        ({"mode": "w", "metadata": {"a": "b\r\nX-Evil: 1"}}, ValueError),
        ({"mode": "w", "content_type": "a\nb"}, ValueError),
        ({"mode": "w", "overwrite": False}, TypeError),
    ],
    ids=str,
)
@pytest.mark.parametrize("place", ["file", "mem"])
def test_bad_open_changes_nothing(request, place, arguments, error):
    url = request.getfixturevalue(place).url("f")
    modfs.write_text(url, "old")
    with pytest.raises(error):
        modfs.open(url, **arguments)
    assert modfs.read_text(url) == "old"


def test_bad_ranges_and_types(mem):
    modfs.write_bytes(url := mem.url("f"), b"data")
    with pytest.raises(ValueError, match="length"):
        modfs.read_bytes(url, 0, -1)
    with pytest.raises(TypeError, match="two integers"):
        modfs.read_bytes(url, 1.5)
    with pytest.raises(ValueError, match="pair"):
        modfs.read_ranges(url, [1, 2])
    with pytest.raises(TypeError, match="several"):
        modfs.read_many(url)
    with pytest.raises(TypeError, match="write_text"):
        modfs.write_bytes(url, "text")
    with pytest.raises(TypeError, match="PathLike"):
        modfs.open(3)


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("1GiB", 1 << 30), ("512mb", 512_000_000), (" 1.5 KiB", 1536)]
)
def test_sizes(monkeypatch, text, size):
    monkeypatch.setenv("MODFS_CACHE_BYTES", text)
    assert f"cache_bytes={size}," in repr(modfs.FileSystem())
    assert "cache_bytes=7," in repr(modfs.FileSystem(cache_bytes=7))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cache_bytes", "lots"),
        ("cache_bytes", -1),
        ("block_size", 0),
        ("metadata_ttl", "nan"),
        ("timeout", 0),
        ("prefetch", "maybe"),
        ("disk_cache", "gs://b"),
    ],
)
def test_bad_settings_name_their_source(monkeypatch, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        modfs.FileSystem(**{name: value})
    monkeypatch.setenv(f"MODFS_{name.upper()}", str(value))
    with pytest.raises(ValueError, match=f"MODFS_{name.upper()} must be"):
        modfs.FileSystem()


def test_unknown_option():
    with pytest.raises(ValueError, match=r"'anon'.*anonymous"):
        modfs.FileSystem(options={"gs://bucket": {"anon": True}})
    with pytest.raises(TypeError, match="must be a dict"):
        modfs.FileSystem(options={"anonymous": True})


def test_longest_prefix_wins_on_slash_boundaries(mem):
    fs = modfs.FileSystem(options={mem.url("a"): {"private": True}, mem.url("a/shared/"): {"private": False}})
    for name in ("a/x", "ab", "a/shared/x"):
        fs.write_text(mem.url(name), name)
    assert [modfs.exists(mem.url(name)) for name in ("a/x", "ab", "a/shared/x")] == [False, True, True]
    fs.copy(mem.url("a/x"), mem.url("copied"))
    assert modfs.read_text(mem.url("copied")) == "a/x"


def test_errors_and_infos_pickle(mem):
    modfs.write_text(mem.url("s/f"), "")
    modfs.write_text(mem.url("t/f"), "")
    for attempt, kind, code in [
        (lambda: modfs.open(mem.url("no")), FileNotFoundError, errno.ENOENT),
        (lambda: modfs.open(mem.url("s/f"), if_version="1"), modfs.FileChangedError, errno.ESTALE),
        (lambda: modfs.open(mem.url("s/f"), "r+"), io.UnsupportedOperation, errno.ENOTSUP),
        (lambda: modfs.copytree(mem.url("s"), mem.url("t"), overwrite=False), modfs.TreeError, errno.EIO),
    ]:
        with pytest.raises(kind) as caught:
            attempt()
        clone = pickle.loads(pickle.dumps(caught.value))
        assert (type(clone), clone.errno, str(clone)) == (kind, code, str(caught.value))
        assert clone.filename.startswith(mem.root)
    assert isinstance(clone.failures[mem.url("s/f")], FileExistsError)
    info = modfs.stat(mem.url("s/f"))
    assert {pickle.loads(pickle.dumps(info))} == {info}
    assert pickle.loads(pickle.dumps(modfs.read_bytes)) is modfs.read_bytes


@quick
@given(st.text("gsfile:/?#@% .\n\u00e9", max_size=14))
def test_fuzz_urls(text):
    with contextlib.suppress(ValueError):
        scheme, path = urls.split(text)
        assert text == (f"{scheme}://{path}" if scheme else path)
    assert "SECRET" not in urls.redact(f"https://user:SECRET@host/{text}?key=SECRET")
    assert "SECRET" not in urls.redact("https://user:a/SECRET@host/f")
    assert urls.split("gs://b/" + text) == ("gs", "b/" + text)


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    root = tmp_path_factory.mktemp("glob")
    for name in ("a", ".a", "ab", "b/a", "b/.b/a", "b/b/b/a", "b/b/[a]", "ba/*", "ba/b/ab"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "b/empty").mkdir()
    modfs.copytree(root, f"mem://{root.name}")
    return str(root), f"mem://{root.name}"


SEGMENTS = st.just("**") | st.lists(
    st.sampled_from([*"ab*?[]!", "[ab]", "[!a]", "[*]", ".b"]), min_size=1, max_size=3
).map("".join)


@settings(quick, max_examples=600)
@given(st.lists(SEGMENTS, min_size=1, max_size=4).map("/".join), st.sampled_from(["", "/"]))
def test_fuzz_globs_against_the_standard_library(trees, pattern, end):
    found = glob.glob(f"{trees[0]}/{pattern}{end}", recursive=True, include_hidden=True)
    # The standard library also makes up "name/" for a final ** under a name that is no directory.
    expected = sorted({path.removeprefix(trees[0]) for path in found if os.path.exists(path)})
    for root in trees:
        assert [path.removeprefix(root) for path in modfs.glob(f"{root}/{pattern}{end}")] == expected


def test_relative_globs(trees, monkeypatch):
    monkeypatch.chdir(trees[0])
    for pattern in ("*", "**", "b/*/a", "./b/*", "**/a", "b/../a*"):
        assert modfs.glob(pattern) == sorted(glob.glob(pattern, recursive=True, include_hidden=True))


def test_glob_limits(mem):
    modfs.write_text(mem.url("a" * 200), "")
    assert modfs.glob(mem.url("*a" * 100 + "b")) == []
    with pytest.raises(ValueError, match="at most"):
        modfs.glob(mem.url("*a" * 300))


def test_fuzz_ranges(gs):
    data, fs = bytes(range(100)), gs.filesystem(block_size=16, cache_bytes=48)
    url = gs.seeded("f", data)

    @quick
    @given(
        st.lists(
            st.tuples(st.integers(-120, 120) | st.integers(), st.none() | st.integers(0, 1 << 70)), max_size=4
        )
    )
    def check(ranges):
        assert fs.read_ranges(url, ranges) == [data[start:][:length] for start, length in ranges]

    check()


def test_fuzz_content_ranges(http):
    data, fs = bytes(range(100)), http.filesystem(block_size=10, metadata_ttl=0, timeout=0.2)
    url = http.seeded("f", data)
    number = st.sampled_from(["20", "29", "100", "0", "19", "30", "*", "-1", "", "2e1", "9" * 30])

    @settings(quick, max_examples=80)
    @given(st.builds("bytes {}-{}/{}".format, number, number, number) | st.text("bytes 0-9/*", max_size=12))
    def check(header):
        def lie(request, handle):
            wanted = byte_range(request.headers["range"], 100)
            return Reply(206, {"Content-Range": header}, data[wanted.start : wanted.stop])

        http.server.inject(lie)
        with contextlib.suppress(OSError):
            assert fs.read_bytes(url, 20, 10) == data[20:30]

    check()


@pytest.mark.parametrize("url", ["zip://a.csv::s3://b/a.zip", "simplecache::s3://b/a"])
def test_a_chained_url_is_refused_as_such(url):
    with pytest.raises(ValueError, match="chained URLs"):
        modfs.read_bytes(url)


def test_local_paths_compare_as_pathlib_does_and_keys_as_they_are_written():
    assert {modfs.Path("./data/a"), modfs.Path("data//a"), modfs.Path() / "data/a"} == {modfs.Path("data/a")}
    assert modfs.Path("./data/a").relative_to("data") == modfs.Path("a")
    assert modfs.Path("s3://b/./a") != modfs.Path("s3://b/a")


@pytest.mark.parametrize("mode", ["w", "wb"])
def test_a_writer_that_is_asked_to_seek_points_to_local_path(mem, mode):
    with modfs.open(mem.url("f"), mode) as file, pytest.raises(OSError, match="local_path"):
        file.seek(0)


def test_makedirs_takes_exist_ok(writable):
    writable.fs.makedirs(writable.url("a/b"), exist_ok=False)
    writable.fs.makedirs(writable.url("a/b"))
    with pytest.raises(FileExistsError):
        writable.fs.makedirs(writable.url("a/b"), exist_ok=False)
