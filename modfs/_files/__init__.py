"""One file at a time: readers, writers, compression and copies."""
