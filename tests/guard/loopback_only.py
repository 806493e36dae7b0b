"""Refuses every connection and look-up that is not for this machine."""

import sys
from urllib.parse import urlsplit

refused = []


def is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    return host in (None, "", "localhost", "::1") or host.startswith("127.")


def check(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event == "modfs.request":  # libcurl's connections, which raise no socket event
        host, proxy, no_proxy = args
        if proxy and all(map(is_local, no_proxy.split(","))):  # so the proxy is sure to be the peer
            host = urlsplit(proxy if "://" in proxy else f"//{proxy}").hostname
    else:
        return
    if not is_local(host):
        refused.append(host)
        raise RuntimeError(f"the tests may not reach {host}")


sys.addaudithook(check)
