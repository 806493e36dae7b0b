"""The functions of ``modfs`` for asyncio, on the same default instance and its caches."""

import modfs as _modfs
from modfs._api.awaitable import Aio as _Aio
from modfs._api.default import default as _default

_aio = _Aio(_default)
__all__ = [name for name in _modfs.__all__ if hasattr(_aio, name)]
globals().update({name: getattr(_aio, name) for name in __all__})
