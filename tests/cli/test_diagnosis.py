"""What ``modfs run --stats`` tells its user, and ``--immutable``."""

import collections
import json
import os
import subprocess
import sys

import pytest

from modfs._cli import diagnosis
from modfs._runtime import report
from support import MIB, MODFS, is_download

EPOCHS = """
import multiprocessing, sys, fsspec
fs = fsspec.filesystem("s3")
paths = fs.glob(sys.argv[1] + "/*")
for epoch in range(2):  # A DataLoader also starts new workers for each epoch.
    with multiprocessing.get_context(sys.argv[2]).Pool(1) as pool:
        assert pool.map(fs.cat_file, paths) == [b"data"] * len(paths)
"""


def job(s3, method, *flags):
    s3.server.log.clear()
    command = [
        *MODFS,
        "run",
        "--stats",
        "--json",
        *flags,
        sys.executable,
        "-c",
        EPOCHS,
        s3.url("train"),
        method,
    ]
    done = subprocess.run(command, env={**os.environ, **s3.environment}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stderr.splitlines()[-1])


def test_the_time_is_reported_by_kind_and_folder(s3):
    s3.put("train/a", b"data")
    seconds = job(s3, "fork")["seconds"]
    for kind in ("listings", "reads", "avoidable"):
        assert list(seconds.pop(kind)) == [s3.url("train")]
    assert seconds == {}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_second_epoch_fetches_nothing(s3, tmp_path, method):
    for number in range(6):
        s3.put(f"train/{number}", b"data")
    sums = job(s3, method, "--immutable", s3.url("train/"), "--disk-cache", tmp_path / "cache")
    assert (sum(map(is_download, s3.server.log)), sums["advice"], "avoidable" in sums["seconds"]) == (
        6,
        [],
        False,
    )
    assert method == "spawn" or s3.requests == 7


@pytest.mark.parametrize("prefix", ["data/train", "s3://data/*", "", "s3://", "s3:///data", "s3://data/a//"])
def test_immutable_takes_only_a_url(run, prefix):
    assert "URL" in run("run", "--immutable", prefix, "true", code=1)[0]


@pytest.mark.parametrize(("prefix", "fault"), [("s4://data", "unknown scheme"), ("s3://data/a ", "a space")])
def test_immutable_refuses_a_prefix_that_could_cover_nothing(run, prefix, fault):
    assert fault in run("run", "--immutable", prefix, "true", code=1)[0]


def test_the_arguments_of_a_job_are_its_own():
    command = [*MODFS, "run", "--immutable", "s3://data", "echo", "--p", "1", "--v"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "--p 1 --v\n"


def test_an_endless_ttl_is_shown_as_json():
    command = [*MODFS, "run", "--immutable", "mem://data", *MODFS, "config", "--json"]
    last = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[-1]
    assert json.loads(last)["value"] == "inf"


def test_no_prefix_is_called_unchanging_if_the_real_library_may_have_written():
    counts, times = diagnosis.split({"avoidable s3://data/a": 9.0})
    assert [len([*diagnosis.advice(counts, times, 9, saw_all=each)]) for each in (True, False)] == [1, 0]


def told(sums, elapsed):
    counts, times = diagnosis.split(collections.Counter(requests=9) + collections.Counter(sums))
    return [*diagnosis.summary(counts, times, elapsed)], [*diagnosis.advice(counts, times, elapsed)]


def test_the_advice_names_the_prefix_that_has_the_time():
    sums = {
        "avoidable s3://data/my set/a": 4.0,
        "avoidable s3://data/my set/b": 4.1,
        "avoidable s3://data": 0.1,
    }
    summary, advice = told(sums | {"stat gs://other/x": 2.0, "read s3://data/my set/a": 1.0}, 9.4)
    assert summary[1:3] == [
        "2.0 s on lookups, 2.0 s of it under gs://other/x",
        "1.0 s on reads, 1.0 s of it under s3://data/my set/a",
    ]
    assert advice == [
        "8.1 s of 9.4 went on round trips to files under s3://data/my set. If they do not change during the "
        "job, add --immutable 's3://data/my set'"
    ]
    assert told(sums, 100)[1] == told(sums | {"create s3://data/my set/checkpoints": 0.1}, 9.4)[1] == []


def test_the_advice_on_unread_bytes():
    assert "MODFS_PREFETCH" in told({"bytes_fetched": 300 * MIB, "bytes_read": MIB}, 1)[1][0]
    assert told({"bytes_fetched": 300 * MIB, "bytes_read": 200 * MIB}, 1)[1] == []


def test_requests_that_overlap_count_once(tmp_path, monkeypatch):
    monkeypatch.setenv(report.FOLDER, str(tmp_path))
    table, ticks = report._Report(), iter([0.0, 3.0, 10.0])
    monkeypatch.setattr(report, "clock", lambda: next(ticks))
    with table.timing("read", "https://me:secret@host/a/f?key=1"), table.timing("read", "s3://b/c/f"):
        pass
    assert report.add_up(tmp_path) == {"read s3://b/c": 3.0, "read https://***@host/a": 7.0}


def test_the_flags_of_the_aws_command(s3, run, tmp_path, monkeypatch):
    (keys := tmp_path / "keys").write_text(
        "[lab]\naws_access_key_id=from-lab\naws_secret_access_key=secret\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    url, flags = s3.seeded("f", b"data"), ("--profile", "lab", "--endpoint-url", s3.server.url)
    assert run("rm", url, "--dryrun", *flags) == [f"delete {url}"]
    assert all("=from-lab/" in request.headers["authorization"] for request in s3.server.log)
    assert run("-q", "-v", *flags, "cp", url, tmp_path / "f") == []
    assert (tmp_path / "f").read_bytes() == b"data"
    assert "empty" in run("ls", url, "--profile", "", code=1)[0]
