"""The public objects: FileSystem, the module's functions and their asyncio versions.

These are thin. ``operations`` has the methods, each of which turns its URLs into Locations and calls a
function in a lower-level package. ``awaitable`` offers the same methods to asyncio, so there is only one copy
of the logic.

All of a FileSystem's state is in its ``Engine``: the settings, the plugins, the caches and the connections.
Its main job is ``locate``, which finds the plugin and the options for a URL.
"""
