"""Loopback servers for the tests and the demo. They listen only on 127.0.0.1.

A real store cannot be made to fail on demand. These servers run in threads of the calling process, log every
request, and let a test inject latency and faults. ``base`` holds that mechanism and ``faults`` the faults.
``gcs`` imitates Google Cloud Storage, and ``web`` has a plain file server and a relay to another server.
"""
