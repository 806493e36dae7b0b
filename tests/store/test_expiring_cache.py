import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from modfs.cache import ExpiringLRUCache
from support import race


def test_age_limit_is_inclusive_and_only_an_insert_restarts_it():
    now = [0.0]
    cache = ExpiringLRUCache(2, clock=lambda: now[0])
    cache.put("hit", 1)
    cache.put("inserted", 1)
    now[0] = 2
    assert cache.get("hit") == 1
    cache.put("inserted", 2)
    now[0] = 2.001
    assert (cache.get("hit"), cache.get("inserted"), len(cache)) == (None, 2, 1)


def test_zero_age_turns_it_off():
    cache = ExpiringLRUCache(0)
    cache.put("a", 1)
    assert [cache.get("a"), cache.get_or_compute("a", lambda: 2), cache.get_or_compute("a", lambda: 3)] == [
        None,
        2,
        3,
    ]


def test_entry_limit_evicts_the_least_recently_used():
    cache = ExpiringLRUCache(60, 2)
    cache.put("a", 1)
    cache.put("b", 2)
    cache.get("a")
    cache.put("c", 3)
    assert [cache.get(key) for key in "abc"] == [1, None, 3]


def test_delete_and_clear():
    cache = ExpiringLRUCache(60)
    cache.put("a", None)
    cache.put("b", 2)
    assert (cache.delete("a"), cache.delete("a"), len(cache)) == (True, False, 1)
    cache.clear()
    assert cache.get("b", "gone") == "gone"


def test_a_failure_is_not_stored_but_none_is():
    cache = ExpiringLRUCache(60)
    with pytest.raises(ZeroDivisionError):
        cache.get_or_compute("a", lambda: 1 / 0)
    assert [cache.get_or_compute("a", lambda: None), cache.get_or_compute("a", lambda: 1)] == [None, None]


def test_one_computation_per_key():
    cache, calls, arrived = ExpiringLRUCache(60), [], threading.Semaphore(0)

    def compute():
        calls.append(1)
        return all(arrived.acquire(timeout=30) for _ in range(8))

    assert race(8, lambda _: (arrived.release(), cache.get_or_compute("a", compute))[1]) == [True] * 8
    assert calls == [1]


@pytest.mark.parametrize(
    "void", [lambda c: c.delete("slow"), lambda c: c.clear(), lambda c: c.put("slow", "new")]
)
def test_a_slow_key_blocks_no_other_and_can_be_voided(void):
    cache, entered, gate = ExpiringLRUCache(60), threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(cache.get_or_compute, "slow", lambda: (entered.set(), gate.wait(30), "old")[2])
        entered.wait(30)
        assert cache.get_or_compute("quick", lambda: 1) == 1
        void(cache)
        assert cache.get_or_compute("slow", lambda: "new") == "new"
        gate.set()
        assert (slow.result(), cache.get("slow")) == ("old", "new")


def test_age_counts_from_the_start_of_the_computation():
    now = [0.0]
    cache = ExpiringLRUCache(2, clock=lambda: now[0])
    assert cache.get_or_compute("a", lambda: now.__setitem__(0, 3) or "stale") == "stale"
    assert cache.get("a") is None


def test_asking_for_its_own_key_is_an_error_and_no_hang():
    cache = ExpiringLRUCache(60)
    with pytest.raises(RuntimeError, match="own key"):
        cache.get_or_compute("a", lambda: cache.get_or_compute("a", int))
