"""The calls in the table of libraries in docs/integrations.md. Each reads the table at a plain s3:// URL."""

import importlib
import io
import os

import fsspec

import modfs
from support import ROOT


def lib(name):
    return importlib.import_module(name)


def _pyarrow_with_filesystem(url):
    return (
        lib("pyarrow.dataset")
        .dataset(url.removeprefix("s3://") + "/t", filesystem=fsspec.filesystem("s3"))
        .to_table()
    )


def _duckdb(url):
    connection = lib("duckdb").connect(config={"autoinstall_known_extensions": False})
    connection.register_filesystem(fsspec.filesystem("s3"))
    return connection.sql(f"SELECT * FROM '{url}/t/0.parquet'").fetchall()


def _zarr(url):
    lib("xarray").Dataset({"a": ("x", [1, 2])}).to_zarr(f"{url}/z", consolidated=False)
    return lib("zarr").open_array(f"{url}/z/a")[:]


def _delta(url):
    options = {"allow_http": "true", "AWS_S3_ALLOW_UNSAFE_RENAME": "true"}
    lib("deltalake").write_deltalake(f"{url}/d", lib("pyarrow").table({"a": [1, 2]}), storage_options=options)
    return lib("deltalake").DeltaTable(f"{url}/d", storage_options=options).to_pyarrow_table()


def _iceberg(url):
    options = {"s3.endpoint": os.environ["AWS_ENDPOINT_URL"], "s3.region": "us-east-1"}
    options |= {"s3.force-virtual-addressing": "false", "s3.resolve-region": "false"}
    with lib("pyiceberg.io").load_file_io(options, url).new_input(f"{url}/t/0.parquet").open() as file:
        return lib("pyarrow.parquet").read_table(io.BytesIO(file.read()))


LIGHT = {
    "pandas, `read_csv`": lambda url: lib("pandas").read_csv(f"{url}/t.csv"),
    "pandas, `read_parquet` with `storage_options`": lambda url: lib("pandas").read_parquet(
        f"{url}/t/0.parquet", storage_options={"anon": False}
    ),
    "pandas, `read_parquet` without them": lambda url: lib("pandas").read_parquet(f"{url}/t/0.parquet"),
    "Dask, `read_csv`": lambda url: lib("dask.dataframe").read_csv(f"{url}/t.csv").compute(),
    "Dask, `read_parquet`": lambda url: lib("dask.dataframe").read_parquet(f"{url}/t").compute(),
    "xarray and zarr": _zarr,
    "pyarrow, given a URL": lambda url: lib("pyarrow.parquet").read_table(f"{url}/t/0.parquet"),
    "pyarrow, given `filesystem=`": _pyarrow_with_filesystem,
    "DuckDB, after `register_filesystem`": _duckdb,
    "polars, `scan_parquet`": lambda url: lib("polars").scan_parquet(f"{url}/t/0.parquet").collect(),
    "s3fs, imported by name": lambda url: (
        lib("s3fs").S3FileSystem(skip_instance_cache=True).cat(f"{url}/t.csv").split()[1:]
    ),
}
HEAVY = {"deltalake": _delta, "pyiceberg": _iceberg}


def check_row(row, call, store, monkeypatch):
    store.use_by_default(monkeypatch)
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    frame = lib("pandas").DataFrame({"a": [1, 2]})
    store.put("t.csv", frame.to_csv(index=False).encode())
    store.put("t/0.parquet", frame.to_parquet())
    assert len(call(store.root)) == 2
    answer = "yes" if modfs.stats()["bytes_read"] else "no"
    assert f"\n| {row} | {answer} |" in (ROOT / "docs/integrations.md").read_text(), answer
