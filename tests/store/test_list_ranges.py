"""A long listing in parallel ranges. The store here has pages of 100 names."""

import bisect
import datetime
import hashlib
import random

import pytest

import modfs
from modfs._runtime.tasks import flatten
from modfs.plugin import Info, Ops, Page, Plugin, Traits
from modfs.plugin.http import RefusedError
from support import is_listing

COUNT, PAGE = 10_000, 100
_random, _day = random.Random(1), datetime.datetime(2024, 11, 20)
NAMES = {
    "hashed": [hashlib.md5(b"%d" % n).hexdigest() for n in range(COUNT)],
    "numbered": [f"part-{n:06}.parquet" for n in range(COUNT)],
    "unpadded": [f"{n}.jpg" for n in range(COUNT)],
    "dated": [f"{_day + datetime.timedelta(minutes=17 * n):%Y-%m-%dT%H:%M}.log" for n in range(COUNT)],
    "lopsided": [f"a{n:03}" for n in range(500)] + [f"zz/é{n * n:09}" for n in range(COUNT - 500)],
    "clusters": [f"n{n // 700 * 7919:08}_{n}" for n in range(COUNT)],
    "folders": [f"day={n // 400:02}/raw/part-{n % 400}" for n in range(COUNT)],
    "letters": ["".join(_random.choices("abcXYZ-._ 日本", k=12)) for _ in range(COUNT)],
}


class Listed:
    def __init__(self, names, order=str, heeds_start=True):
        self.names, self.order, self.heeds_start = sorted(set(names), key=order), order, heeds_start
        self.asked, self.depth, self.before = [], {}, lambda request: None
        self.fs = modfs.FileSystem()
        ops = Ops(
            stat=print,
            read=print,
            list=self.page,
            list_recursive=self.page,
            traits=Traits(ordered_listing=True),
        )
        self.fs.register(Plugin(scheme="long", ops=ops))

    async def page(self, directory, request):
        self.asked.append(request)
        self.before(request)
        start = request.token or (request.start if self.heeds_start else "")
        at = bisect.bisect_left(self.names, self.order(start), key=self.order) if start else 0
        entries = [Info(name=name, size=1) for name in sorted(self.names[at : at + PAGE])]
        return Page(entries=entries, next_token="".join(self.names[at + PAGE : at + PAGE + 1]))

    def listing(self):
        store = self.fs._engine.locate("long://d").store
        return [name for name, _ in flatten(store.descendants("d"))]


@pytest.mark.parametrize("kind", NAMES)
def test_every_name_comes_once_and_in_order(kind):
    store = Listed(NAMES[kind])
    assert store.listing() == store.names
    longest_chain = max(
        sum(each.start == start for each in store.asked) for start in {r.start for r in store.asked}
    )
    assert len(store.asked) <= 2 * COUNT // PAGE and longest_chain <= COUNT // PAGE // 4


def test_a_short_listing_costs_nothing_more():
    store = Listed(NAMES["numbered"][: 3 * PAGE])
    assert (store.listing(), len(store.asked)) == (store.names, 3)


@pytest.mark.parametrize(
    "order",
    [lambda name: hashlib.md5(name.encode()).digest(), lambda name: name.split("/")],
    ids=["none", "walk"],
)
def test_a_store_with_another_order_loses_nothing(order):
    names = [f"{n // 300:02}{'/-.'[n % 3]}{n}" for n in range(COUNT)]
    assert sorted(Listed(names[: COUNT // 2] + NAMES["numbered"], order).listing()) == sorted(
        names[: COUNT // 2] + NAMES["numbered"]
    )
    late = [*(f"0{n:04}" for n in range(1000)), *(f"1{name}" for name in names)]
    assert sorted(Listed(late, order).listing()) == sorted(late)


@pytest.mark.parametrize(
    "order",
    [lambda name: name.split("/"), lambda name: name.encode("utf-16-be"), lambda name: (name.lower(), name)],
    ids=["walk", "utf-16", "caseless"],
)
def test_an_order_that_departs_from_bytes_only_here_and_there_loses_and_repeats_nothing(order):
    for seed in range(40):
        chance = random.Random(seed)
        letters = chance.choice(["0123456789-/", "ab\uff5a\U00020000", "aAbB01_", "0123/. "])
        names = {
            "".join(chance.choices(letters, k=chance.randint(1, 7))).strip("/") + "x" for _ in range(3000)
        }
        store = Listed([*(f"!{n:03}" for n in range(3 * PAGE)), *names], order)
        assert sorted(store.listing()) == sorted(store.names)


@pytest.mark.parametrize("refuses", [False, True])
def test_a_store_that_cannot_start_anywhere_is_listed_from_its_beginning(refuses):
    store = Listed(NAMES["numbered"], heeds_start=False)

    def refuse(request):
        if request.start and refuses:
            raise RefusedError(400, "no such parameter")

    store.before = refuse
    assert store.listing() == store.names
    assert len(store.asked) <= COUNT // PAGE + 12


def test_an_error_in_a_range_is_raised():
    store = Listed(NAMES["numbered"])

    def refuse(request):
        if (request.token or request.start) > "part-005":
            raise PermissionError

    store.before = refuse
    with pytest.raises(PermissionError):
        store.listing()


@pytest.mark.parametrize("seed", range(5))
def test_names_that_stay_are_listed_once_while_others_come_and_go(seed):
    chance, steady = random.Random(seed), NAMES["numbered"][::2]
    store = Listed(NAMES["numbered"])

    def change(request):
        store.names = sorted(steady + chance.sample(NAMES["numbered"][1::2], 2000))

    store.before = change
    found = store.listing()
    assert found == sorted(set(found)) and set(steady) <= set(found)


def test_one_level_of_a_bucket_is_listed_in_ranges(gs):
    names = [f"d/{n:05}" + ("/x" if n % 7 == 0 else "") for n in range(12_000)]
    for name in names:
        gs.put(name, b"")
    assert gs.fs.listdir(gs.url("d")) == [name[2:7] for name in names]
    assert any("startOffset" in request.query for request in gs.server.log if is_listing(request))
