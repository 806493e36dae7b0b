"""Four PyTorch DataLoader workers read one zip through gs://, and share the fetches through a disk cache.

It needs torch, and starts a GCS server of its own.
"""

from __future__ import annotations

import io
import os
import random
import tempfile
import zipfile

import torch
from torch.utils.data import DataLoader, Dataset

import modfs
from modfs_conformance._servers.gcs import GcsServer

SAMPLES, SAMPLE_BYTES = 1000, 32_000


class ZipDataset(Dataset[torch.Tensor]):
    def __init__(self, filesystem: modfs.FileSystem, url: str) -> None:
        self.filesystem, self.url = filesystem, url
        self.archives: dict[int, zipfile.ZipFile] = {}

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> torch.Tensor:
        if os.getpid() not in self.archives:  # opened in each worker, since a ZipFile does not pickle
            self.archives[os.getpid()] = zipfile.ZipFile(self.filesystem.open(self.url, "rb"))
        return torch.frombuffer(bytearray(self.archives[os.getpid()].read(f"{index}.bin")), dtype=torch.uint8)


def main() -> None:
    samples = [random.Random(index).randbytes(SAMPLE_BYTES) for index in range(SAMPLES)]
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for index, sample in enumerate(samples):
            archive.writestr(f"{index}.bin", sample)
    with GcsServer("data", latency=0.03) as server, tempfile.TemporaryDirectory() as folder:
        server.put("data/train.zip", packed.getvalue())
        options = {"gs": {"endpoint": server.url, "anonymous": True}}
        dataset = ZipDataset(modfs.FileSystem(disk_cache=folder, options=options), "gs://data/train.zip")
        for epoch in (1, 2):
            server.log.clear()
            loader = DataLoader(dataset, batch_size=50, shuffle=True, num_workers=4)
            if sum(int(batch.sum()) for batch in loader) != sum(map(sum, samples)):
                raise SystemExit("wrong bytes")
            fetched = sum(request.sent for request in server.log) / packed.getbuffer().nbytes
            print(f"epoch {epoch}: {len(server.log)} requests, {fetched:.2f} times the archive fetched")


if __name__ == "__main__":
    main()
