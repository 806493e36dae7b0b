"""From a writable file to a published one."""
