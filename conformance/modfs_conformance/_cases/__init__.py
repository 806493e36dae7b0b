"""The cases, with one module for each topic. Importing a module declares its cases.

A case's docstring is the rule that a report shows when the case fails.
"""
