"""How the suite is run, from the command line and from pytest."""

import json
import subprocess
import sys

import pytest

from modfs._cli.main import main
from modfs_conformance._servers import faults


@pytest.fixture
def suite(gs, monkeypatch, capsys):
    gs.use_by_default(monkeypatch)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*flags):
        code = main(["conformance", gs.root, *map(str, flags)])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def no_copies(gs):
    gs.server.inject(faults.status(403), times=10**6, when=lambda request: "rewriteTo" in request.path)


def test_bad_set_up_stops_it_with_one_message(gs, suite):
    gs.server.inject(faults.status(403), times=10**6)
    code, out, err = suite()
    assert (code, out, err.count("\n"), gs.requests < 10) == (1, "", 1, True)
    assert "the suite cannot look for its folder and make it at gs://bucket: PermissionError" in err
    assert "modfs_plugins/gcs/" in suite("--traceback")[2]


def test_failures_and_stopping_at_the_first(suite, no_copies):
    code, out, _ = suite("-k", "_copy")
    assert (code, out.count("FAILED") > 2, "rule: In a folder with 'f'" in out, "Traceback" in out) == (
        1,
        True,
        True,
        False,
    )
    code, out, _ = suite("-k", "_copy", "-x", "--traceback")
    assert (code, out.count("FAILED"), "Traceback" in out) == (1, 1, True)


def test_accepted_failures(suite, no_copies, tmp_path):
    (known := tmp_path / "known").write_text("# ours\n\nbasics.06[1278]*: no rights\nbasics.063_copy: once\n")
    code, out, _ = suite("-k", "basics.06", "--accept", known, "--json", tmp_path / "report")
    assert (code, json.loads((tmp_path / "report").read_text())["accepted"]) == (0, 8)
    assert "accepted 8: no rights" in out
    assert "although listed as a failure: basics.063_copy" in out
    for line, fault in (("basics.061_copy", "write CASE: REASON"), ("basic.*: why", "no case matches")):
        known.write_text(line)
        assert f"line 1: {fault}" in suite("--accept", known)[2]


def test_progress_shows_in_a_log(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["conformance", "mem://progress", "-k", "basics."]) == 0
    assert "200 of 208 done" in capsys.readouterr().out


def test_under_pytest(gs, tmp_path, no_copies):
    (tmp_path / "test_it.py").write_text(f"""
import pytest
from modfs_conformance import Suite, Target

class TestBroken(Suite):
    @pytest.fixture
    def target(self):
        return Target("gs://none", options={gs.options})

class TestKnown(Suite):
    @pytest.fixture
    def target(self):
        return Target("gs://bucket", options={gs.options}, known_failures={{"*_copy": "no rights"}})
""")
    command = [sys.executable, "-m", "pytest", "-q", "-k", "basics.060 or basics.061"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 2 passed, 3 skipped" in out
    assert ("2 xfailed" in out, "No such bucket" in out) == (True, True)
