"""The command ``run``, which switches a whole job to modfs. ``startup/sitecustomize.py`` does the switch."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from modfs._cli import diagnosis
from modfs._cli.console import Console, printable
from modfs._model import settings
from modfs._model.errors import describe
from modfs._runtime import report

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGQUIT)
_CANNOT_RUN, _NOT_FOUND = 126, 127  # A shell uses these codes.


def run(console: Console) -> int:
    command = console.args.command
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise ValueError("name a command, as in: modfs run python train.py")
    startup = str(Path(__file__).with_name("startup"))
    search_path = os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": search_path}
    environment["MODFS_RUN_REMOTES"] = " ".join(console.fs._engine.registry.remotes)
    in_force = console.fs._engine.settings
    if console.args.disk_cache:
        environment[settings.variable("disk_cache")] = in_force.disk_cache or ""
    if in_force.call_options:
        environment[settings.RUN_OPTIONS] = json.dumps([*in_force.run_options, in_force.call_options])
    if console.args.verbose:
        environment["MODFS_RUN_VERBOSE"] = "1"
    try:
        if console.args.stats:
            console.args.stats = False  # The counts that matter are the command's, and not this process's.
            return _run_and_report(command, environment, as_json=console.args.json)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command must not.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except (FileNotFoundError, PermissionError) as error:
        print(f"modfs: {command[0]}: {describe(error)}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN


def _run_and_report(command: list[str], environment: dict[str, str], *, as_json: bool) -> int:
    with tempfile.TemporaryDirectory(prefix="modfs-run-", ignore_cleanup_errors=True) as folder:
        children: list[subprocess.Popen[bytes]] = []
        early: list[int] = []  # These signals came while the command was being started.

        def pass_on(number: int, frame: object = None) -> None:
            if not children:
                early.append(number)
            # The terminal sends Ctrl-C to the command as well, which must not get it twice.
            elif number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
                children[0].send_signal(number)

        # Under nohup or in the background, the command must start with the same signals ignored. It may then
        # set handlers of its own, so those are passed on too, once it has started.
        ignored = [number for number in _PASSED_ON if signal.getsignal(number) == signal.SIG_IGN]
        for number in set(_PASSED_ON).difference(ignored):
            signal.signal(number, pass_on)
        began = time.monotonic()
        child = subprocess.Popen(command, env={**environment, report.FOLDER: folder}, close_fds=False)
        children.append(child)
        for number in ignored:
            signal.signal(number, pass_on)
        for missed in early:
            child.send_signal(missed)
        code = child.wait()
        elapsed, notes = time.monotonic() - began, Path(folder, report.LEFT_OUT)
        counts, times = diagnosis.split(report.add_up(folder))
        left_out = sorted(set(notes.read_text().splitlines())) if notes.exists() else []
    advice = list(diagnosis.advice(counts, times, elapsed, saw_all=not left_out))
    lines = [*diagnosis.summary(counts, times, elapsed), *(f"left to {what}" for what in left_out), *advice]
    record = {**counts, "seconds": times, "left_out": left_out, "advice": advice}
    print(
        json.dumps(record) if as_json else "\n".join(printable(f"modfs: {line}") for line in lines),
        file=sys.stderr,
        flush=True,
    )
    # A signal killed the command. This process dies of the same one, so that its parent sees the cause.
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
