"""Everything that the author of a plugin needs to import."""

from modfs._model.errors import FileChangedError, PluginError, TransientError
from modfs._model.info import Info
from modfs._model.ops import (
    API_VERSION,
    AppendRequest,
    AsyncUpload,
    BufferedUpload,
    Context,
    CopyRequest,
    DeleteRequest,
    Download,
    ListRequest,
    Ops,
    Page,
    Plugin,
    ReadRequest,
    SignRequest,
    Traits,
    Upload,
    WriteRequest,
)

__all__ = [
    "API_VERSION", "AppendRequest", "AsyncUpload", "BufferedUpload", "Context", "CopyRequest",
    "DeleteRequest", "Download", "FileChangedError", "Info", "ListRequest", "Ops", "Page", "Plugin",
    "PluginError", "ReadRequest", "SignRequest", "Traits", "TransientError", "Upload", "WriteRequest",
]  # fmt: skip
