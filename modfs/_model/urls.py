"""Splits URLs without decoding them, and hides the secrets in them."""

from __future__ import annotations

import os
import re

Url = str | os.PathLike[str]

LOCAL_SCHEME, MEMORY_SCHEME = "file", "mem"
MAX_URL_LENGTH = 32_768
SCHEME = re.compile(r"[a-z][a-z0-9+._-]*", re.ASCII | re.IGNORECASE)

_COLLAPSED = re.compile(r"([a-z][a-z0-9+.-]+):/(?!/)", re.ASCII | re.IGNORECASE)
# This matches fsspec's chained URLs. In a store's key, "::" is ordinary text, so after a "://" it counts only
# if the protocol is one that wraps another.
_CHAINED = re.compile(r"(?:\w+::|(?:zip|tar|libarchive|reference|dir|\w*cached?)://.*::)[\w+.-]+://")
# A URL either begins the text or follows fsspec's "::". One anywhere else is part of a key, and not a secret.
_USER_INFO = re.compile(r"((?:^|::)[\w+.-]+://)[^/?#]*:[^/?#]*@")
# The groups are the scheme, the user info, the host with the path, and the query or fragment. A colon that is
# not followed by a port starts a password, which may hold a slash and so runs to the last "@".
_WEB_SECRETS = re.compile(
    r"((?:^|(?<=::))https?:/+)([^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$)).*@)?([^?#]*)(.*)",
    re.IGNORECASE | re.DOTALL,
)


def as_text(url: Url) -> str:
    if type(url) is str:
        return url
    # A remote modfs.Path refuses os.fspath, so it offers its text another way.
    text = getattr(url, "_modfs_url", url)
    if not isinstance(text, str | bytes | os.PathLike):
        raise TypeError(f"a URL is a str or an os.PathLike, not {type(url).__name__}")
    return os.fsdecode(text)


def split(url: Url) -> tuple[str, str]:
    """Returns the scheme in lower case, empty for a plain path, and all that follows it."""
    text = url if type(url) is str else as_text(url)
    if not text:
        raise ValueError("the URL is empty")
    if len(text) > MAX_URL_LENGTH:
        raise ValueError(f"the URL has {len(text)} characters, and the limit is {MAX_URL_LENGTH}")
    if ":/" not in text:
        return "", text
    if collapsed := _COLLAPSED.match(text):
        raise ValueError(
            f"{redact(text)!r} has one slash after the scheme, which is what pathlib makes of a URL. "
            f"Pass '{collapsed[1]}://...' as a str or a modfs.Path, or start a local path with './'"
        )
    scheme, separator, path = text.partition("://")
    if "::" in text and _CHAINED.match(text):
        raise ValueError(
            f"{redact(text)!r} is one of fsspec's chained URLs, and modfs takes no '::'. Open it with "
            "fsspec.open, after modfs.replace_in_fsspec if modfs is to fetch the bytes"
        )
    if not separator or "/" in scheme:
        return "", text
    if not SCHEME.fullmatch(scheme):
        raise ValueError(f"malformed URL {redact(text)!r}: {scheme!r} is not a scheme name")
    scheme = scheme.lower()
    if scheme == LOCAL_SCHEME:
        path = path[len("localhost") :] if path.startswith("localhost/") else path
        if not path.startswith("/"):
            raise ValueError(f"malformed URL {text!r}: a file URL is absolute, as in 'file:///data/x'")
    return scheme, path


def redact(url: str) -> str:
    """Makes a URL fit for a log or a message: no password, and no query on a web address."""
    if "@" not in url and "?" not in url and "#" not in url:
        return url
    if web := _WEB_SECRETS.search(url):
        return f"{url[: web.start()]}{web[1]}{'***@' if web[2] else ''}{web[3]}{'?***' if web[4] else ''}"
    return _USER_INFO.sub(r"\1***@", url)


def absolute(path: str) -> str:
    """Makes a local path absolute. It keeps any "..", which after a symbolic link cannot be cancelled out."""
    return os.path.join(os.getcwd(), path) if ".." in path.split("/") else os.path.abspath(path)


def ancestors(path: str) -> list[str]:
    """Returns the directories above a path, each with its last slash, from the outermost inwards."""
    return [path[: at + 1] for at in range(len(path) - 1) if path[at] == "/"]


def as_directory(path: str) -> str:
    """Returns the path as a prefix to which a child's name can be appended."""
    return path if not path or path.endswith("/") else path + "/"


def bucket_of(path: str) -> str:
    """Returns the first segment. The ARN of an S3 access point stands in a bucket's place, and has two."""
    first, _, rest = path.partition("/")
    if first.startswith("arn:") and first.endswith(":accesspoint"):
        return f"{first}/{rest.partition('/')[0]}"
    return first


def expand_home(path: str) -> str:
    """Expands the ``~`` at the start of a local path, as a shell would have."""
    expanded, first = os.path.expanduser(path), path.partition("/")[0]
    if expanded != path and os.path.lexists(first):
        reason = f"write './{path}' for the one here, or {expanded!r} for the one in the home folder"
        raise ValueError(f"{path!r} is ambiguous, as the working directory has an entry {first!r}; {reason}")
    return expanded


def base_name(path: str) -> str:
    return path.removesuffix("/").rpartition("/")[2]


def parent_of(path: str) -> str:
    """Returns all of a file's path up to its last slash, which is empty if it has none."""
    return path[: path.rfind("/") + 1]


def name_of(url: str) -> str:
    """Returns the last segment, without the query of a web address."""
    if url[:1] in "hH" and _WEB_SECRETS.match(url):
        url = redact(url).removesuffix("?***")
    return url.removesuffix("/").rpartition("/")[2]


def is_plain_relative(name: str) -> bool:
    """Says whether a file system would keep a relative name as it is, and so inside its folder."""
    return {"", ".", ".."}.isdisjoint(name.removesuffix("/").split("/"))
