"""The plugins that come with modfs.

Each plugin translates the operations of `Ops` into calls to one kind of store: local files, memory, HTTP, S3,
GCS, Azure, or any fsspec back end. The plugins use `modfs.plugin` and nothing else of the core.

The S3, GCS and Azure packages import most of their modules in `connect`, so that loading a plugin stays cheap
and does not need the vendor's SDK.
"""

# An old pickle may name a module of this package that has since moved. Importing modfs registers an alias for
# each such module (see modfs._pickles), and this package is imported before any of them is looked up.
import modfs.plugin  # noqa: F401
