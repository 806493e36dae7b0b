import loopback_only  # noqa: F401
import unhedged  # noqa: F401
