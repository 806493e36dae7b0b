"""Predicts which bytes a reader will want next.

A request takes tens of milliseconds however small it is. A reader that waits for each one is slow, so we
request the bytes before they are needed. Each module here recognises one way of reading:

- ``streams``: forward or backward through a file;
- ``parquet``: the same columns of each row group;
- ``random_access``: jumps, as in an HDF5 file or an archive;
- ``file_order``: the files of a listing, one after another.

``policy`` combines the first three for one file. All of them only give advice. They do no I/O and read no
clock, so they are easy to test. A wrong prediction wastes bytes, and can never cause a wrong result.
`make bench PARTS=heuristics` shows what each one gains.
"""
