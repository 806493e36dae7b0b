"""What the fsspec adapter answers from its own listings, and for how long."""

import pytest


def four_calls(adapter, url):
    return (
        adapter.isfile(url),
        adapter.info(url)["size"],
        adapter.size(url),
        adapter.modified(url).year > 2000,
    )


@pytest.mark.parametrize("listing", ["ls", "glob", "find"])
def test_four_calls_answer_from_the_adapters_listing(cloud, now, listing):
    url, adapter = cloud.seeded("d/f", b"old"), cloud.fs.as_fsspec()
    getattr(adapter, listing)(cloud.url("d/*" if listing == "glob" else "d"), detail=listing == "find")
    cloud.put("d/f", b"longer")
    cloud.server.log.clear()
    assert (four_calls(adapter, url), cloud.requests) == ((True, 3, 3, True), 0)
    now[0] += 5
    assert adapter.size(url) == 6


NEWS = {
    "exists": lambda adapter, url: adapter.exists(url),
    "cat_file": lambda adapter, url: adapter.cat_file(url),
    "open": lambda adapter, url: adapter.open(url).close(),
    "refresh": lambda adapter, url: adapter.info(url, refresh=True),
    "invalidate_cache": lambda adapter, url: adapter.invalidate_cache(),
    "pipe_file": lambda adapter, url: adapter.pipe_file(url, b"longer"),
}


@pytest.mark.parametrize("news", NEWS)
def test_what_a_later_reply_shows_replaces_the_listings_entry(gs, news):
    url, adapter = gs.seeded("d/f", b"old"), gs.fs.as_fsspec()
    adapter.ls(gs.url("d"))
    gs.put("d/f", b"longer")
    NEWS[news](adapter, url)
    assert adapter.size(url) == 6


def test_absence_and_other_adapters_do_not_use_the_listing(gs):
    url, adapter = gs.seeded("d/f", b"old"), gs.fs.as_fsspec()
    adapter.ls(gs.url("d"))
    assert adapter.isfile(gs.seeded("d/new", b""))
    assert (gs.fs.as_fsspec().size(gs.seeded("d/f", b"longer")), gs.fs.stat(url).size) == (6, 6)
    adapter.rm_file(url)
    assert not adapter.isfile(url)


@pytest.mark.parametrize(
    ("options", "size"),
    [({"use_listings_cache": False}, 6), ({"listings_expiry_time": 1}, 6), ({"listings_expiry_time": 60}, 3)],
)
def test_fsspecs_options_for_the_listing_cache(gs, now, options, size):
    url, adapter = gs.seeded("d/f", b"old"), type(gs.fs.as_fsspec())(filesystem=gs.fs, **options)
    adapter.ls(gs.url("d"))
    gs.put("d/f", b"longer")
    now[0] += 2 if size == 6 else 30
    assert adapter.size(url) == size


def test_a_loop_that_outlasts_its_listing_lists_again(gs, now):
    urls, adapter = [gs.seeded(f"d/{number:02}", b"x") for number in range(20)], gs.fs.as_fsspec()
    adapter.ls(gs.url("d"))
    now[0] += 6
    assert (list(map(adapter.size, urls)), gs.requests) == ([1] * 20, 3)
