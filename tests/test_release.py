"""Programs, plugins and stored data from each release in tests/releases keep working."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

import modfs
import record_release
import released_plugin
from modfs_conformance import Target, _runner
from support import run_python

FOLDER = Path(__file__).with_name("releases")
RELEASES = sorted(path.name for path in FOLDER.iterdir())
# The changelog has the upgrade step for each of these.
REMOVED = {"Pending", "start_read", "start_commit", "warm_up"}
REMOVED_FLAGS = {"modfs sync": {"-n 0"}}
NEW_DEFAULTS = {"replace_in_fsspec.mimic": "True", "Path.url": "'.'"}
each_release = pytest.mark.parametrize("release", RELEASES)


def recorded(release, name):
    return json.loads((FOLDER / release / f"{name}.json").read_text())


@each_release
def test_names_and_signatures(release):
    today = record_release.names()
    for name, recorded_parameters in recorded(release, "names").items():
        if REMOVED.intersection(name.split(".")):
            continue
        old = [each for each in recorded_parameters if each[0] not in REMOVED]
        if name.startswith("modfs.aio.") and any(each[0] == "kwargs" for each in old):
            old = recorded(release, "names")[name.replace(".aio", "")]  # It passed them on to that function.
        old = [[*each[:2], NEW_DEFAULTS.get(f"{name.rpartition('.')[2]}.{each[0]}", each[2])] for each in old]
        assert [each for each in today[name] if each in old] == old, name
        for parameter, kind, default in (each for each in today[name] if each not in old):
            assert default is not None or kind.startswith("VAR_"), f"{name} now needs {parameter}"
        positional = [each for each in old if each[1].startswith("POSITIONAL")]
        assert today[name][: len(positional)] == positional, name


@each_release
def test_commands_and_flags(release):
    today = record_release.flags()
    for command, old in recorded(release, "flags").items():
        assert set(old) - REMOVED_FLAGS.get(command, set()) <= set(today[command]), command


CHECKS = {
    "filesystem": "it.read_bytes('old://kept') == it.read_bytes('table://kept') == DATA",
    "method": "it('old://kept') == DATA and '12345678' in repr(it)",
    "function": "it is modfs.read_bytes",
    "info": "it == modfs.Info(url='old://kept', name='kept', size=70_000, version='1')",
    "path": "it.read_bytes() == DATA",
    "path_stat": "it.st_size == 70_000",
    "binary": "it.read() == DATA[100:]",
    "text": "it.read() == DATA.decode('latin-1')",
    "adapter": "it.cat_file('old/kept') == DATA",
    "stand_in": "it.cat_file('kept') == DATA",
    "open_file": "it.open().read() == DATA",
    "request": "it == modfs.plugin.ReadRequest(start=1, length=2)",
    "tree_error": "type(it.failures['old://d/f']) is FileExistsError",
    "changed": "type(it) is modfs.FileChangedError and it.filename == 'old://kept'",
    "refusal": "isinstance(it, OSError) and 'HTTP 400' in str(it)",
    "gfile": "modfs.write_text('mem://f', 'x') and it.read() == 'x'",
    "gfile_stat": "it.is_directory",
    "configured": "'timeout=7' in repr(it) and it.write_text('mem://f', '') and not modfs.exists('mem://f')",
    "mimic": "it.cat_file('kept') == DATA",
    "shared_reader": "it.read() == DATA[200:] and it.size == 70_000",
    "sync_result": "(it.copied, it.deleted, it.skipped) == (['f'], [], [])",
    "full_info": "(it.checksums, it.properties, it.version_id) == ({'md5': '0' * 32}, {'acl': 'x'}, '7')",
    "bare_info": "it == modfs.Info() and not it.checksums",
    "busy": "type(it).__name__ == 'BusyError' and it.retry_after == 2",
}  # fmt: skip


@pytest.mark.parametrize(
    ("release", "name"), [(r, name) for r in RELEASES for name in recorded(r, "pickles")]
)
def test_a_pickle_loads_in_a_new_process_and_pickles_again(release, name):
    code = """
        import base64, pickle, sys
        it = pickle.loads(pickle.dumps(pickle.loads(base64.b64decode(sys.argv[1]))))
        import modfs
        from released_plugin import DATA
        print(eval(sys.argv[2]))
    """
    assert run_python(code, recorded(release, "pickles")[name], CHECKS[name]) == "True\n"


@each_release
def test_a_disk_cache(release, tmp_path):
    fs = modfs.FileSystem(disk_cache=shutil.copytree(FOLDER / release / "disk-cache", tmp_path / "cache"))
    fs.register(released_plugin.plugin)
    released_plugin.lengths_asked.clear()
    assert fs.read_bytes("old://kept") == released_plugin.DATA
    assert (released_plugin.lengths_asked, fs.stats()["disk_bytes_read"]) == ([], 70_000)


def releases_with(name):
    return pytest.mark.parametrize("release", [each for each in RELEASES if (FOLDER / each / name).exists()])


@releases_with("sync-records")
def test_sync_records(release, tmp_path, monkeypatch):
    cache = shutil.copytree(FOLDER / release / "sync-records", tmp_path / "cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    fs = record_release.with_a_twin("twin")
    released_plugin.lengths_asked.clear()
    assert (fs.sync("old://d", "old://twin").skipped, released_plugin.lengths_asked) == (["f"], [])


@releases_with("half-a-download")
def test_a_half_finished_download(release, tmp_path):
    (packed,) = (FOLDER / release / "half-a-download").iterdir()
    (tmp_path / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    fs = record_release.download(tmp_path)
    assert (os.listdir(tmp_path), (tmp_path / "big").read_bytes() == record_release.BIG) == (["big"], True)
    assert fs.stats()["bytes_fetched"] < 0.7 * len(record_release.BIG)


def test_the_endpoints_under_which_a_disk_cache_files_objects(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    engine = modfs.FileSystem(options={"s3://far": {"region": "eu-west-1"}})._engine
    assert [
        engine.locate(url).store.ops.store_id for url in ("gs://b", "s3://b", "s3://far", "https://h")
    ] == [
        "https://storage.googleapis.com",
        "https://s3.amazonaws.com",
        "https://s3.eu-west-1.amazonaws.com",
        "",
    ]


def test_a_plugin_passes_the_suite():
    target = Target("old://scratch", plugin=released_plugin.plugin)
    results = [_runner.run_case(target, case, "cached") for case in _runner.all_cases()]
    assert [(result.name, result.detail) for result in results if result.outcome == "failed"] == []
    assert sum(result.outcome == "passed" for result in results) > 100
