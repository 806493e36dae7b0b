import os
import re
import subprocess
import sys

import pytest

import api_reference
import stubs
from modfs._cli.arguments import make_parser
from modfs._cli.main import main
from modfs_conformance._servers.gcs import GcsServer
from support import ROOT, boto_client, examples, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, moto_port):
    code = examples(page)
    if "(Suite)" not in code:
        with GcsServer("my-bucket") as server:
            boto_client(moto_port).create_bucket(Bucket="my-bucket")
            run_python(
                code,
                env={
                    "STORAGE_EMULATOR_HOST": server.url,
                    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{moto_port}",
                },
            )
        return
    (tmp_path / "test_page.py").write_text(code)
    only = [
        "-k",
        "basics.10"
        if page.name == "conformance.md"
        else "not (scale or paging or uncached or races or writing or names or model or basics)",
    ]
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


def test_the_api_reference_is_current():
    if os.environ.get("UPDATE_DOCS"):
        (ROOT / "docs/api.md").write_text(api_reference.page())
    assert (ROOT / "docs/api.md").read_text() == api_reference.page()


def test_the_stubs_for_editors_are_current():
    for name, text in stubs.stubs().items():
        if os.environ.get("UPDATE_DOCS"):
            (ROOT / name).write_text(text)
        assert (ROOT / name).read_text() == text


def test_the_config_file_of_the_docs(tmp_path, monkeypatch, capsys):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL)
    (tmp_path / "config.toml").write_text(text)
    monkeypatch.setenv("MODFS_CONFIG", str(tmp_path / "config.toml"))
    (tmp_path / "aws").write_text("[profile lab]")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    assert main(["config"]) == 0
    assert 'options."s3://lab".profile = "lab"' in capsys.readouterr().out


def test_every_command_is_in_the_manual():
    commands = re.findall(r"(?m)^    ([a-z-]+)\b", make_parser().format_help())
    assert len(commands) >= 16
    assert [
        name for name in commands if f"| `{name}" not in (ROOT / "docs/command-line.md").read_text()
    ] == []


def test_the_guard_refuses_other_hosts():
    import loopback_only

    with pytest.raises(RuntimeError, match="may not reach"):
        sys.audit("socket.getaddrinfo", "example.invalid", 443, 0, 0, 0)  # the event alone, with no look-up
    assert loopback_only.refused.pop() == "example.invalid"
