"""Work on many files at a time: ``read_many``, glob, and copying, moving, deleting or syncing a tree.

A copy, a move or a sync first lists its source into a ``Plan``, and then works on many files at once. One
file that fails does not stop the others, and a TreeError at the end names all that did.

A deletion cannot be undone, so a move or a sync deletes only after every copy has succeeded. For the same
reason, a filter pattern that looks like a mistake is refused before anything is changed.
"""
