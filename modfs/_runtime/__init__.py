"""What the process shares: the worker pool, fork handling, memory, counters and HTTP."""
