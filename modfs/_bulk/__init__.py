"""Work on many files at a time: ``read_many``, glob, and copying, moving, deleting or syncing a tree.

A copy, a move or a sync first lists its source into a ``Plan``, and then works on many files at once. One
file that fails does not stop the others, and a TreeError at the end names all that did.

Nothing is deleted on a guess. A move or a sync deletes only after every copy has succeeded, and a filter that
may have been meant otherwise is refused before any change.
"""
