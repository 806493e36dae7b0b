"""The conformance suite for modfs schemes.

Run it with ``modfs conformance URL``, or in your own pytest::

    from modfs_conformance import Suite, Target

    class TestMyScheme(Suite):
        @pytest.fixture
        def target(self):
            return Target("my://scratch")
"""

from modfs_conformance._harness import Target
from modfs_conformance._pytest import Suite

__all__ = ["Suite", "Target"]
