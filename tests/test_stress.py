import json

import pytest

import stress
from modfs._blocks.disk_folder import Folder
from modfs_conformance._servers.gcs import GcsServer
from support import eventually, finish, settle, start_python


def test_threads_under_faults_and_a_tiny_cache(tune):
    tune(hedge_samples=4, calm_seconds=0.001)  # A store that has just been busy gets no hedges.
    counts, fs = stress.run(20_000, seed=1)
    assert counts.total() >= 20_000
    assert (
        min(counts[kind] for kind in ("write", "sequential read", "whole read", "range read", "invalidate"))
        > 0
    )
    assert (
        min(fs.stats()[name] for name in ("retries", "evictions", "hits", "shared_fetches", "hedges_won")) > 0
    )
    settle(fs)
    fs.invalidate()
    assert (fs.stats()["cached_bytes"], list(fs._engine.ram.files)) == (0, [])


WORKER = """
    import json, modfs, stress, sys
    options, folder, seed, operations = sys.argv[1:]
    disk = {"disk_cache": folder, "disk_cache_bytes": "2MiB"}
    fs = modfs.FileSystem(**stress.SETTINGS, **disk, options=json.loads(options))
    stress.work(fs, 60, seed)
    print("running", flush=True)
    stress.work(fs, int(operations), seed)
    print(fs.stats()["disk_bytes_read"])
"""


@pytest.mark.usefixtures("children_hedge")
def test_processes_on_one_disk_cache_with_kill_9(tmp_path):
    with GcsServer("b") as server:
        options = json.dumps(stress.prepare(server, seed=2))
        steady = [start_python(WORKER, options, tmp_path, seed, 4000) for seed in range(3)]
        for seed in range(3, 8):
            victim = start_python(WORKER, options, tmp_path, seed, 10**6)
            assert victim.stdout.readline() == "running\n"
            last = server.log[-1]
            eventually(lambda last=last: server.log[-1] is not last)
            victim.kill()
            assert victim.communicate()[1] == ""
        for out, err in map(finish, steady):
            assert (int(out.split()[1]) > 0, err) == (True, "")
    assert 0 < sum(size for _, size, _ in Folder(str(tmp_path), 0).segments()) <= 2 << 20
