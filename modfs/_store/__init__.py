"""Turns a plugin's few functions into a complete store, with retries, freshness and directories.

These objects lie between a URL and a plugin's ops table:

- A ``Location`` names one file or directory: a store and a path.
- A ``Store`` holds the settings and the caches for the URLs under one prefix.
- Its ``Namespace`` gives it directories, whether the plugin has real ones or only keys.
- Its ``Driver`` calls the ops, with retries, and checks what they return.
- A ``Connection`` is the plugin, started with one set of options. Prefixes with equal options share it.
- A ``Channel`` holds what that connection has learnt about the network to one bucket or host.

``fetch`` is the only way to read, except for local files, which the plugin's ``open`` op hands out directly.
``commits`` is the only place that asks whether a write has landed.
This package turns whatever a plugin does wrong into an error, so the code above can trust its results.
"""
