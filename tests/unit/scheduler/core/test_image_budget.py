"""Which images stage 0 is told to fetch, and from which row."""

from vlmesh.scheduler.core.images import ImageCacheManager, Prefetch, Release
from vlmesh.scheduler.core.sequence import Image, Sequence


def asking(position=0, **sizes):
    """A sequence with these images, one after another, that has got as far as `position`."""
    images, start = [], 0
    for key, size in sizes.items():
        images.append(Image(key, "encoder", (range(start, start + size),)))
        start += size
    return Sequence(0, [9] * start + [1], start + 1, 1, images=tuple(images), num_scheduled=position)


def update(cache, running, waiting=(), in_flight="", cached=0):
    """Each prefetch as its key and first row, and each release as it is."""
    orders = cache.update(in_flight, running, waiting, lambda sequence: cached)
    return [(order.image.key, order.first_row) if isinstance(order, Prefetch) else order for order in orders]


def test_many_images_make_room_for_another_sequences_one():
    cache, many = ImageCacheManager(6), asking(a=2, b=2, c=2, d=2)
    assert update(cache, [many]) == [("a", 0), ("b", 0), ("c", 0)]
    assert update(cache, [many, asking(x=1)]) == [Release("c"), ("x", 0)]


def test_a_small_image_passes_a_large_one_but_never_takes_its_room():
    cache, large, small = ImageCacheManager(6), asking(b=6), asking(x=1)
    assert update(cache, [asking(a=5), large, small]) == [("a", 0), ("x", 0)]
    assert update(cache, [large, small]) == [Release("a"), Release("x"), ("b", 0)]


def test_waiting_sequences_get_only_the_room_that_is_left_and_lose_it_when_cancelled():
    cache, running, waiting = ImageCacheManager(6), [asking(a=2)], [asking(b=2), asking(c=2), asking(d=2)]
    assert update(cache, running, waiting) == [("a", 0), ("b", 0), ("c", 0)]
    assert update(cache, [*running, asking(x=2)], waiting) == [Release("c"), ("x", 0)]
    assert update(cache, running) == [Release("b"), Release("x")]


def test_nothing_is_fetched_ahead_that_the_prefix_cache_covers():
    assert update(ImageCacheManager(99), [], [asking(a=4, b=4, c=4)], cached=6) == [("b", 2), ("c", 0)]


def test_a_waiting_sequence_whose_cached_prefix_shrinks_is_not_fetched_for_at_every_block():
    cache, sequence = ImageCacheManager(9), asking(a=8)
    assert [update(cache, [], [sequence], cached=cached) for cached in (6, 4, 2)] == [[("a", 6)], [], []]
    assert update(cache, [sequence]) == [Release("a"), ("a", 0)]


def test_earlier_rows_are_fetched_once_no_step_uses_the_later_ones():
    cache, late, early = ImageCacheManager(9), asking(6, a=8), asking(a=8)
    assert update(cache, [late]) == [("a", 6)]
    cache.finish_prefetch(1, succeeded=True)
    assert [cache.is_ready(late.images[0], position) for position in (5, 6)] == [False, True]
    assert update(cache, [late, early], in_flight="a") == []
    assert not cache.is_ready(late.images[0], 7)
    assert update(cache, [late, early]) == [Release("a"), ("a", 0)]
