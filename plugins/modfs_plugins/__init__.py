"""The plugins that come with modfs. They use `modfs.plugin` and nothing else of the core."""

import modfs.plugin  # noqa: F401  (so that old pickles find the modules that have moved)
