"""A plugin made whole: retries, version checks, the metadata cache and directories."""
