"""Values with no I/O: URLs, Info, errors, the ops table, settings and tuning."""
