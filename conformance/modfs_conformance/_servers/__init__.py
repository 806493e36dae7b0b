"""Loopback servers for the tests and the demo. They listen on 127.0.0.1 alone."""
