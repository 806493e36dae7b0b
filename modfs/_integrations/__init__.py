"""Adapters to other libraries and habits."""
