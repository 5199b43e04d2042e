from hypothesis import given, settings
from hypothesis import strategies as st

from llamabind.text import StopFilter
from llamabind.tokens import common_length, distinct_cells


@settings(max_examples=300)
@given(
    st.lists(st.text("ab!", max_size=4)),
    st.lists(st.text("ab!", min_size=1, max_size=4), max_size=3),
)
def test_stops_do_not_depend_on_how_text_is_split(pieces, stops):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if hits := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, hits))]
            break
    stream = StopFilter(stops)
    assert "".join(map(stream.feed, pieces)) + stream.flush() == expected


@given(
    st.integers(0, 300), st.lists(st.lists(st.integers(0, 1), max_size=40), min_size=2, max_size=5)
)
def test_prefixes(shared, tails):
    lists = [[7] * shared + tail for tail in tails]
    prefixes = [{tuple(tokens[: i + 1]) for i in range(len(tokens))} for tokens in lists]
    assert common_length(*lists[:2]) == len(prefixes[0] & prefixes[1])
    assert distinct_cells(lists) == len(set().union(*prefixes))
