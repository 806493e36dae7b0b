"""The plugins that come with modfs. They use `modfs.plugin` and nothing else of the core."""
