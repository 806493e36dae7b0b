"""Work on one file at a time: reading, writing, copying and moving it.

A reader is a stack. ``readers`` has the io objects that users hold. Under them, a ``RemoteFile`` keeps the
cursor and verifies the checksum, and an ``OpenVersion`` gets the bytes of one version from the caches or the
store. ``opening`` finds out which version that is.

A writer is a stack too. ``writers`` has the io objects, and decides whether a ``close()`` is to publish the
file. Under them, a ``Sink`` compresses the bytes and feeds them to the plugin's upload.

A reader gives the bytes of only one version. A writer that replaces a file publishes all or nothing. The
exceptions are a call of ``sync()``, which publishes the bytes so far, and local files that are written in
place, as with mode ``a`` or ``r+``.
"""
