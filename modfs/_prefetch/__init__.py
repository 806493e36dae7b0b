"""What to fetch next. These policies have no I/O, threads or clock."""
