import re
import subprocess
import sys
from pathlib import Path

import pytest

from modfs_conformance._servers.gcs import GcsServer
from support import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    code = examples(page)
    if "(Suite)" not in code:
        with GcsServer("my-bucket") as server:
            run_python(code, env={"STORAGE_EMULATOR_HOST": server.url})
        return
    (tmp_path / "test_page.py").write_text(code)
    only = ["-k", "basics.10"] if page.name == "conformance.md" else []
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *only], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, " passed" in done.stdout) == (0, True), done.stdout[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / name).read_text())
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
        ]


def test_the_guard_refuses_other_hosts():
    import loopback_only

    with pytest.raises(RuntimeError, match="may not reach"):
        sys.audit("socket.getaddrinfo", "example.invalid", 443, 0, 0, 0)  # the event alone, with no look-up
    assert loopback_only.refused.pop() == "example.invalid"
