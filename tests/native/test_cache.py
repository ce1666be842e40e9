from tinygrad_seq.native.cache import Recent, clear_caches


def test_the_entry_that_went_unused_the_longest_is_forgotten():
    cache = Recent(2)
    cache.put("a", 1)
    cache.put("b", 2)
    cache.get("a")
    cache.put("c", 3)
    assert list(map(cache.get, "abc")) == [1, None, 3]


def test_clearing_reaches_every_cache():
    cache = Recent(2)
    cache.put("a", 1)
    clear_caches()
    assert cache.get("a") is None
