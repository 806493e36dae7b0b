"""The conformance suite for modfs schemes.

Run it with ``modfs conformance URL``, or in your own pytest::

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
    """Only Suite needs pytest, so the demo can use the servers without it."""
    if name != "Suite":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from modfs_conformance._pytest import Suite

    return Suite
