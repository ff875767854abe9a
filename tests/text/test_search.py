from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_alive.text.matching import OPTIONAL_SPACE, fold
from megatron_alive.text.search import Normalised

UNITS = [*"aIZ7(,+яЙ潮ßİﬁ½ \n\xa0", "I\u0307", "e\u0301", "и\u0306", "潮\u0301", "\u1112\u1161\u11ab", "ｶﾞ"]


@pytest.mark.parametrize("turkish", [False, True])
@given(st.lists(st.sampled_from([*UNITS, " ", " "]), max_size=12))
def test_a_copy_leads_back_to_the_characters_that_it_was_made_of(turkish, units):
    normalise = partial(fold, case_sensitive=False, turkish=turkish)
    copy = Normalised.of("".join(units), normalise)
    assert copy.text.strip() == " ".join("".join(map(normalise, units)).split())
    tight, start = copy.without(OPTIONAL_SPACE), 0
    assert tight.text == OPTIONAL_SPACE.sub("", copy.text)
    for unit in units:
        if not unit.isspace():
            assert (start, start + len(unit)) in tight.find(normalise(unit))
        start += len(unit)
