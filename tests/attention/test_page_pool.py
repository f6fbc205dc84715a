from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.attention.page_pool import PagePool, Prefix


def store(pool, tokens):
    pages = pool.allocate(-(-len(tokens) // pool.page_size))
    pool.remember(tokens, pages)
    pool.release(pages)
    return pages


def test_a_prefix_may_end_inside_a_page():
    pool = PagePool(8, 4)
    pages = store(pool, [1, 2, 3, 4, 5, 6, 7])
    assert pool.find([1, 2, 3, 4, 5, 6, 9]) == Prefix(pages, 6)
    assert pool.find([1, 2, 9, 4, 5]) == Prefix(pages[:1], 2)
    assert pool.find([5, 6, 7]) == Prefix([], 0)


def test_logprobs_last_as_long_as_their_pages():
    pool = PagePool(2, 4)
    pages = pool.allocate(2)
    pool.remember([1, 2, 3, 4, 5, 6, 7], pages, [None, -2, -3, -4, -5, -6])
    pool.remember([1, 2, 3, 4], pages)
    pool.release(pages)
    assert pool.find_logprobs([1, 2, 3, 4, 5, 6, 7]) == [None, -2, -3, -4, -5, -6]
    assert pool.find_logprobs([1, 2, 9]) == [None, -2]
    store(pool, [1, 2, 3, 4, 8])
    assert pool.find_logprobs([1, 2, 3, 4]) == []


def test_pages_in_use_follow_the_tokens_and_not_the_pool():
    pool = PagePool(1000, 4)
    assert max(page for i in range(200) for page in store(pool, [i] * 12)) < 6


@settings(max_examples=100)
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=8), min_size=2, max_size=12))
def test_what_is_found_is_what_the_pages_hold(texts):
    pool, written = PagePool(6, 2), {}
    for text in texts:
        prefix = pool.find(text)
        for i, page in enumerate(prefix.pages):
            end = min(2 * i + 2, prefix.length)
            assert written[page][:end] == text[:end]
        written |= {page: text[: 2 * i + 2] for i, page in enumerate(store(pool, text))}
        assert pool.find(text).length == len(text)
        assert pool.available == 6
