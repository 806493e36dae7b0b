"""What a type checker and an editor see of the API."""

import inspect
import re
import subprocess
import sys

import modfs
from support import ROOT

PROGRAM = """
import modfs

def blocking(fs: modfs.FileSystem) -> None:
    reveal_type(modfs.open("a").read())  # str
    reveal_type(fs.open("a", "rb").read_at(0, 1))  # bytes
    with modfs.open("a", "wb", content_type="a/b") as file:
        file.write(b"x")
        file.abort()
    with fs.open("a", "w") as text:
        text.write(b"x")  # error
    modfs.read_bytes("a", lenght=1)  # error

async def awaited(fs: modfs.FileSystem) -> None:
    reveal_type(await modfs.aio.listdir("a"))  # list[str]
    reveal_type((await fs.aio.stat("a")).is_dir)  # bool
    await modfs.aio.copy("a")  # error
    async with modfs.aio.open("a", "rb") as file:
        reveal_type(await file.read())  # bytes
"""


def test_mypy_on_a_users_program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "program.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.replace("builtins.", "")
    found = re.findall(r'program.py:(\d+): (?:(error)|note: Revealed type is "(.*)")', report)
    expected = {at: line.split("  # ")[1] for at, line in enumerate(PROGRAM.split("\n"), 1) if "  # " in line}
    assert {int(at): error or kind for at, error, kind in found} == expected, report


def test_aio_has_the_signatures_of_the_blocking_functions():
    for name in modfs.aio.__all__:
        ours, theirs = (inspect.signature(getattr(door, name)).parameters for door in (modfs.aio, modfs))
        assert [(each.name, each.default) for each in ours.values()] == [
            (each.name, each.default) for each in theirs.values()
        ]
