"""Reads and writes while signals and forks come at chosen or random moments. Every byte is checked.

python tests/interruptions.py URL every|random COUNT
"""

import faulthandler
import inspect
import os
import random
import signal
import sys
import threading
import traceback
import warnings

import modfs

root, moments, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
fs = modfs.FileSystem(cache_bytes="2MiB", metadata_ttl=600)
DATA = random.Random(0).randbytes(1_300_000)
chance, raised, seen, is_armed = random.Random(1), [], set(), False
warnings.simplefilter(
    "ignore"
)  # an interrupted call may drop a writer or a coroutine, and forks have threads


def scan():
    fs.invalidate(f"{root}/data")
    with fs.open(f"{root}/data", "rb") as file:
        assert file.read(100) + file.read(300_000) + file.read() == DATA


def write():
    with fs.open(f"{root}/out", "wb") as file:
        file.write(DATA[:100])
        file.write(DATA[100:])


def several():
    assert list(fs.read_many(fs.glob(f"{root}/dat*") * 2)) == [DATA] * 2
    fs.copy(f"{root}/data", f"{root}/out")
    assert fs.read_ranges(f"{root}/out", [(5, 5), (-9, 9)]) == [DATA[5:10], DATA[-9:]]


def save():
    fs.write_bytes(f"{root}/saved", state := chance.randbytes(8))
    assert (
        fs.read_bytes(f"{root}/saved") + fs.read_bytes(f"{root}/data", 999_999, 9)
        == state + DATA[999_999:][:9]
    )


def fork():
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(fs.read_bytes(f"{root}/data") != DATA)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def interrupt(kind):
    raised.append(kind("from the handler"))
    raise raised[-1]


def handler(number, frame):
    global is_armed, landed
    if is_armed:
        is_armed, landed = False, traceback.extract_stack(frame, 5)
        reaction()


def at_a_new_place(frame, event, _):
    place = frame.f_code, frame.f_lasti, reaction
    is_entry = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
    if (is_entry or event == "c_return") and "modfs" in frame.f_globals["__name__"] and place not in seen:
        sys.setprofile(None)
        seen.add(place)
        signal.raise_signal(signal.SIGALRM)


def attempt(work):
    """Says whether the signal came."""
    global is_armed
    faulthandler.dump_traceback_later(60, exit=True)
    raised.clear()
    try:
        is_armed = True
        if moments == "every":
            sys.setprofile(at_a_new_place)
        else:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 0.02) * chance.random() + 1e-5)
        work()
        was_hit, is_armed = not is_armed, False
        is_lost_by_io = raised and any(frame.name == "tell" for frame in landed)
        assert not raised or unraisable or is_lost_by_io, f"{raised} was swallowed in {landed}"
    except BaseException as error:
        if raised != [error]:
            raise
        was_hit = True
    sys.setprofile(None)
    unraisable.clear()
    assert fs.read_bytes(f"{root}/out") == DATA
    return was_hit


def keep_reading():
    while True:
        assert fs.read_bytes(f"{root}/data") == DATA


# Python itself drops an exception that is raised inside a finalizer, or while io asks a new file for its
# position.
sys.unraisablehook = (unraisable := []).append
threading.excepthook = lambda details: (print(details, file=sys.stderr), os._exit(3))
signal.signal(signal.SIGALRM, handler)
for name in ("data", "out"):
    fs.write_bytes(f"{root}/{name}", DATA)
REACTIONS = [lambda: interrupt(KeyboardInterrupt), lambda: interrupt(TimeoutError), save]
if "://" not in root:  # os.path takes any OSError for "no"
    del REACTIONS[1]
hits = 0
for work in (scan, write, several):
    work()
    for reaction in REACTIONS if moments == "every" else ():  # noqa: B007
        while attempt(work):
            hits += 1
if moments == "random":
    threading.Thread(target=keep_reading, daemon=True).start()
    for _ in range(count):
        reaction = chance.choice([*REACTIONS, lambda: interrupt(RuntimeError), fork])
        hits += attempt(chance.choice([scan, write, several]))

signal.setitimer(signal.ITIMER_REAL, 0)  # or it could fire at exit, when the handler is gone
faulthandler.cancel_dump_traceback_later()
assert fs.stats()["cached_bytes"] <= 2 << 20
print(hits)
