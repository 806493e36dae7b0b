"""The estimates and the policies, driven by simulated networks with no I/O and no clock."""

import itertools

import pytest

from modfs._blocks.ram import CachedFile
from modfs._prefetch.policy import Policy
from modfs._prefetch.streams import Shares
from modfs._runtime.link import Link
from support import KIB, MIB


@pytest.fixture
def no_hedges():
    """Nothing can be late here, so these tests keep the usual tuning."""


def link_after(rounds, latency, connection_rate, total_rate):
    """Each round has as many requests at once as the link's own estimates allow."""
    link = Link()
    link.replied(latency)
    link.received(256 * KIB, 256 * KIB / min(connection_rate, total_rate), 1)  # as open does
    for _ in range(rounds):
        size = link.request_bytes()
        count = min(64, -(-link.in_flight_bytes() // size))
        for _ in range(count):
            link.replied(latency)
            link.received(size, size / min(connection_rate, total_rate / count), count)
    return link


NETWORKS = {
    "in the region": (0.03, 50 * MIB, 500 * MIB),
    "next door": (0.001, 50 * MIB, 500 * MIB),
    "narrow": (0.03, 10 * MIB, 10 * MIB),
    "at home": (0.02, MIB, MIB),
    "far, with slow connections": (0.15, 2 * MIB, 60 * MIB),
    "wide": (0.03, 100 * MIB, 2000 * MIB),
}


@pytest.mark.parametrize("network", NETWORKS)
def test_the_estimates_find_the_link_and_fill_it_without_a_long_queue(network):
    latency, connection_rate, total_rate = NETWORKS[network]
    link = link_after(30, latency, connection_rate, total_rate)
    assert (link.latency, link.bandwidth) == (latency, pytest.approx(total_rate, rel=0.3))
    assert link.in_flight_bytes() / link.request_bytes() * connection_rate >= total_rate
    assert link.in_flight_bytes() <= max(MIB, total_rate * (0.25 + 6 * latency))


def test_the_estimates_follow_a_link_that_narrows():
    link = link_after(10, *NETWORKS["wide"])
    for _ in range(40):
        link.received(MIB, 0.25, 1)
    assert (link.bandwidth, link.request_bytes()) == (4 * MIB, 512 * KIB)


def test_the_number_of_transfers_is_averaged_over_time():
    link = Link()
    before = link.count_transfers(1, now=10.0)
    link.count_transfers(2, now=11.0)
    assert link.count_transfers(-1, now=12.0) - before == 1 + 3


def test_the_limit_on_silence_follows_the_slowest_recent_reply():
    link = Link()
    assert link.stalled_after == 4
    link.replied(0.03)
    assert link.stalled_after == 2
    link.replied(3)
    assert link.stalled_after == 12


def policy_for(size, link, shares=None):
    file = CachedFile("f", 1, size)
    file.handles.add(object())
    return Policy(file, 64 * KIB, True, shares or Shares(256 * MIB), link)


def window_after(policy, progress):
    """Reads so far from the start, and returns how much is asked for beyond that."""
    guesses = []
    for at in range(0, progress, 64 * KIB):
        guesses += policy.on_first_read(at, at + 64 * KIB, has_cursor=True).predictions
    assert all(first.stop == second.start for first, second in itertools.pairwise(guesses))
    return guesses[-1].stop - progress if guesses else 0


def test_a_window_grows_with_progress_up_to_what_the_link_can_bring():
    def window(network, progress):
        return window_after(policy_for(1 << 30, link_after(30, *NETWORKS[network])), progress)

    assert window("in the region", 64 * KIB) == 0
    assert MIB < window("in the region", 256 * KIB) < 8 * MIB
    assert 64 * MIB < window("in the region", 8 * MIB) <= 96 * MIB
    assert MIB < window("narrow", 8 * MIB) < 6 * MIB


def test_streams_share_the_budget_and_a_closed_one_gives_its_share_back():
    shares, link = Shares(256 * MIB), Link()
    others = [policy_for(1 << 30, link, shares) for _ in range(3)]
    for other in others:
        window_after(other, 128 * KIB)
    crowded = policy_for(1 << 30, link, shares)
    assert window_after(crowded, MIB) <= 24 * MIB
    for other in (*others, crowded):
        other.close()
    assert window_after(policy_for(1 << 30, link, shares), MIB) > 32 * MIB


def misses_before_the_whole_file(size, link):
    policy = policy_for(size, link)
    for count in range(1, 2000):
        at = MIB + count * 7_654_321 % (size - 2 * MIB)
        if (
            sum(guess.stop - guess.start for guess in policy.on_miss(at, at + 10, 0, False)[1].predictions)
            == size
        ):
            return count
    return None


def test_a_random_reader_gets_the_whole_file_sooner_where_round_trips_cost_more():
    counts = [
        misses_before_the_whole_file(100 * MIB, link_after(30, *NETWORKS[network]))
        for network in ("in the region", "next door", "narrow")
    ]
    assert counts[0] < 6 < 30 < min(counts[1:])
