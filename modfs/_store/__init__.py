"""Turns a plugin's few functions into a complete store, with retries, freshness and directories.

- A ``Location`` names one file or directory: a store and a path.
- A ``Store`` answers for the URLs under one prefix. It is built up by inheritance: ``driver`` calls the ops
  and checks what they return, ``store`` adds the caches, and ``directories`` adds real or emulated folders.
- A ``Connection`` is the plugin, started with one set of options. Prefixes with equal options share it. It
  has a ``Channel`` for each bucket or host, with what has been learnt about the network to it.

``fetch`` is the only way to read, except for local files, which the plugin's ``open`` op hands out directly.
``upload`` and ``deletes`` change files, and ``commits`` is the only place that asks whether a change has
landed. This package turns whatever a plugin does wrong into an error, so the code above can trust its
results.
"""
