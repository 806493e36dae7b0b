"""The conformance suite for modfs schemes.

modfs relies on each plugin to do what its ops and traits declare. This suite checks that against a live
store. Each case states one rule, works in a fresh random folder that it removes afterwards, and is skipped if
the plugin lacks something that it needs. Most cases run twice, with and without modfs's caches.

``_cases`` holds the cases, ``_harness`` what they are written with, and ``_runner`` the code that runs them.
``_servers`` holds loopback servers for modfs's own tests and demo.

Run the suite with ``modfs conformance URL``, or in your own pytest::

    from modfs_conformance import Suite, Target

    class TestMyScheme(Suite):
        @pytest.fixture
        def target(self):
            return Target("my://scratch")
"""

from typing import TYPE_CHECKING

from modfs_conformance._harness import Target

if TYPE_CHECKING:
    from modfs_conformance._pytest import Suite

__all__ = ["Suite", "Target"]


def __getattr__(name: str) -> object:
    """Imports Suite on first use, because it needs pytest and the demo uses the servers without pytest."""
    if name != "Suite":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from modfs_conformance._pytest import Suite

    return Suite
