"""The ``modfs`` command.

``arguments`` declares the commands and their flags, and ``main`` runs one and turns its outcome into an exit
code. Each other module is named after the commands that it holds. A command is a function that takes a
``Console``, which has the parsed arguments, the FileSystem and the ways to print.
"""
