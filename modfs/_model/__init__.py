"""The plain values that all other packages use: URLs, Info, errors, settings and the plugin contract.

Nothing here talks to a store or starts a thread. ``ops`` is the place to start, as it defines what a plugin
is asked and what it has to answer.
"""
