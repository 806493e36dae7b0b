"""Other libraries' interfaces, on top of a FileSystem: fsspec's and pathlib's.

The fsspec adapter is one class, spread over three modules by inheritance: ``fsspec_lookups`` resolves
paths and lists, ``fsspec_bulk`` has the calls on many files, and ``fsspec`` has the rest. It serves
``modfs://`` URLs. A subclass of it, a *stand-in*, takes the place of s3fs, gcsfs or adlfs for one scheme, and
with ``mimic`` it also copies that library's habits.

An option or an argument that modfs cannot honour is refused by name and never dropped, since it might have
asked for encryption.
"""
