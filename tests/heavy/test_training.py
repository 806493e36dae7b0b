"""The parts of docs/integrations.md that need large libraries. ``make test-heavy`` runs them."""

import json
import os
import re
import subprocess
import sys
import threading

import pytest

from library_calls import HEAVY, check_row
from support import MODFS, ROOT, free_port, is_download, run_python


def recipe(name):
    (code,) = re.findall(
        rf"```py\n(# {name}\n.*?)```", (ROOT / "docs/integrations.md").read_text(), re.DOTALL
    )
    return code


@pytest.mark.parametrize("row", HEAVY)
def test_a_row_of_the_table(s3, stand_in, monkeypatch, row):
    check_row(row, HEAVY[row], s3, monkeypatch)


def test_two_ranks_save_and_load_a_checkpoint_under_torchrun(minio, tmp_path):
    (tmp_path / "train.py").write_text(recipe("train.py").replace("s3://my-bucket", minio.root))
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [
        *MODFS,
        "run",
        "--stats",
        "--json",
        *torchrun,
        f"--master-port={free_port()}",
        tmp_path / "train.py",
    ]
    environment = {**os.environ, **minio.environment, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stderr.splitlines()[-1])["requests"] >= minio.requests > 0
    assert minio.keys() == [f"checkpoint/{name}" for name in (".metadata", "__0_0.distcp", "__1_0.distcp")]


def test_a_dataloader_fetches_each_file_once_and_each_batch_at_once(gs):
    for number in range(256):
        gs.put(f"train/{number:03}.bin", bytes([number]) * 100)
    code = recipe("loader.py").replace("gs://my-bucket", gs.root)
    code += "print(sorted(int(row[0]) for batch in loader for row in batch) == list(range(256)))"
    barrier = threading.Barrier(32, timeout=60)
    gs.server.inject(lambda request, handle: (barrier.wait(), handle(request))[1], when=is_download, times=32)
    assert run_python(code, env=gs.environment) == "True\n"
    assert len({request.path for request in gs.server.log if is_download(request)}) == 256
