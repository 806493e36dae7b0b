"""Finds the open transaction to which a write through the fsspec adapter belongs.

A program may call ``fsspec.open`` inside ``with fs.transaction``. With s3fs that write joins the transaction,
because fsspec caches instances and so hands out ``fs`` again. Our instances are not cached, so
``fsspec.open`` makes a new one. This module lets the new instance join the transaction of an equal one, if
the same thread began it. Other threads stay out, so that a failed transaction does not discard their files.
"""

from __future__ import annotations

import os
import threading
from typing import Any, NamedTuple, Self

from modfs._integrations.fsspec_bulk import Bulk


class _OpenTransaction(NamedTuple):
    owner: Transactions
    # A forked child inherits this record. It must not join the transaction, which it would never commit.
    process: int
    thread: int


# The key is the owner's id, since equal instances may each have a transaction of their own.
_open_transactions: dict[int, _OpenTransaction] = {}


class Transactions(Bulk):
    @property
    def _intrans(self) -> bool:
        """fsspec sets this attribute while a transaction is open."""
        found = _open_transactions.get(id(self))
        return found is not None and found.process == os.getpid()

    @_intrans.setter
    def _intrans(self, is_open: bool) -> None:
        if is_open:
            _open_transactions[id(self)] = _OpenTransaction(self, os.getpid(), threading.get_ident())
        else:
            _open_transactions.pop(id(self), None)

    def _transaction_owner(self) -> Self | None:
        """Returns the instance whose open transaction this one's writes belong to, if there is one."""
        if self._intrans:
            return self
        # The newest transaction is the innermost, so it is tried first.
        for owner, process, thread in reversed(_open_transactions.copy().values()):
            if (process, thread) == (os.getpid(), threading.get_ident()) and owner == self:
                return owner
        return None

    def pipe(self, path: Any, value: bytes | None = None, **kwargs: Any) -> None:
        # The files are written on workers, which would not find this thread's transaction.
        Bulk.pipe(self._transaction_owner() or self, path, value, **kwargs)
