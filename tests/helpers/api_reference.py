"""Builds docs/api.md from the signatures and docstrings."""

import dataclasses
import importlib
import inspect
import re
import sys
import textwrap

HEAD = """# API reference

This page is built from the docstrings. Each function of `modfs` is also a method of `FileSystem`, apart from
`configure`, and [`modfs.aio`](reading-and-writing.md#asyncio) has them as coroutines.
[`modfs.gfile`](integrations.md#modfsgfile) has TensorFlow's names, and `Path` has pathlib's.
"""
MODULES = ("modfs", "modfs.cache", "modfs.plugin", "modfs.plugin.http", "modfs_conformance")


def signature(name, thing):
    try:
        found = inspect.signature(thing)
    except ValueError:  # an exception
        return f"{name}({thing.__base__.__name__})"
    if getattr(thing, "_is_protocol", False):
        return name
    shown = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name[0] != "_"]
    text = str(
        found.replace(
            parameters=[each for each in shown if each.name != "self"], return_annotation=found.empty
        )
    )
    result = (
        ""
        if inspect.isclass(thing) or found.return_annotation == "None"
        else f" -> {found.return_annotation}"
    )
    text = re.sub(r"<built-in function (\w+)>", r"\1", text).replace("<factory>", "...")
    return name + text + re.sub(r"\w+\.", "", result)


def prose(thing):
    text = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    assert text and not text.startswith(f"{getattr(thing, '__name__', '')}("), f"{thing} has no docstring"
    return inspect.cleandoc(text).replace("``", "`")


def fields(kind):
    """Yields the fields of a dataclass that have a comment starting with "#:"."""
    source = inspect.getsource(
        sys.modules["modfs._model.ops" if kind.__module__ == "modfs.plugin" else "modfs._model.info"]
    )
    (body,) = re.findall(rf"(?ms)^class {kind.__name__}\b.*?(?=^\S)", source)
    for comment, name in re.findall(r"((?:    #:.*\n)+)    (\w+):", body):
        yield f"- `{name}`: {' '.join(comment.replace('#:', '').split()).replace('``', '`')}"


def members(kind):
    if dataclasses.is_dataclass(kind) and kind.__module__ in ("modfs", "modfs.plugin"):
        yield from fields(kind)
    functions = importlib.import_module("modfs").__all__ if kind.__name__ == "FileSystem" else ()
    inherited = vars(kind.__base__) if kind.__name__ == "FileSystem" else {}
    for name, member in {**vars(kind), **inherited}.items() if kind.__name__ not in ("Path", "Suite") else ():
        is_method = inspect.isfunction(member)
        if name[0] != "_" and name not in functions and (is_method or isinstance(member, property)):
            title = signature(name, member) if is_method else name
            yield f"- `{title}`" + (f": {' '.join(prose(member).split())}" if member.__doc__ else "")


def page():
    parts = [HEAD.strip()]
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## `{module.__name__}`")
        for name in sorted(module.__all__, key=str.lower):
            if callable(thing := getattr(module, name)):
                code = textwrap.fill(
                    signature(name, thing), 110, initial_indent=" " * 4, subsequent_indent=" " * 8
                )
                parts += [
                    f"### {name}",
                    code,
                    prose(thing),
                    "\n".join(members(thing) if inspect.isclass(thing) else ()),
                ]
    return "\n\n".join(filter(None, parts)) + "\n"
