from mmcore.lru import LRUCache


def test_the_entry_that_was_used_longest_ago_goes_first():
    cache = LRUCache(max_entries=2)
    cache.put("a", 1)
    cache.put("b", 2)
    assert cache.get("a") == 1

    assert cache.put("c", 3) == ["b"]
    assert cache.get("b") is None


def test_sizes_count_once_and_only_while_their_entries_stay():
    cache = LRUCache(max_entries=9, max_bytes=10)
    cache.put("gone", 0, size=9)
    cache.discard("gone")

    assert [cache.put(key, 0, size=5) for key in "aabc"] == [[], [], [], ["a"]]
    assert cache.put("huge", 0, size=11) == ["b", "c", "huge"]
