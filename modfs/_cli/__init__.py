"""The ``modfs`` command.

``arguments`` declares the commands and their flags, and ``main`` runs one and turns its outcome into an exit
code. A command is a function that takes a ``Console`` (from ``console``), which has the parsed arguments, the
FileSystem and the ways to print. ``sources`` expands the URLs and patterns that a command is given. Each
other module holds one command or a few related ones.
"""
