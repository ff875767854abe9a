import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_alive.actor.packing import pack
from megatron_alive.objective.samples import Sample, WeightedSample
from megatron_alive.objective.terms import LossTerm

pytestmark = pytest.mark.gpu_path

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=4)


@given(st.lists(st.tuples(TOKENS, TOKENS, st.booleans()), max_size=8), st.integers(1, 20), st.integers(1, 3))
def test_a_token_has_the_route_of_the_first_sequence_that_has_one_however_the_rows_are_cut(sequences, cap, ranks):
    items, expected = [], {}
    for number, (prompt, response, is_sampled) in enumerate(sorted(sequences, key=lambda s: s[0] + s[1][:-1])):
        inputs, routes = prompt + response[:-1], None
        if is_sampled:  # Each sequence disagrees with all others.
            routes = np.array([[[number, position]] for position in range(len(inputs))], np.uint8)
            for position in range(len(inputs)):
                expected.setdefault(tuple(inputs[: position + 1]), [[number, position]])
        sample = Sample(0, "sft", np.array(prompt, np.int32), np.array(response, np.int32), routes=routes)
        items.append(WeightedSample(sample, LossTerm(sample.term), 1.0))

    for rows in pack(items, cap, ranks, 1, 100, with_routes=True):
        for row in (row for row in rows if len(row.labels)):
            path = []
            for index, (token, position) in enumerate(zip(row.tokens.tolist(), row.positions, strict=True)):
                path[position:] = [token]
                found = row.routes.experts[index].tolist() if row.routes and row.routes.is_given[index] else None
                assert found == expected.get(tuple(path))
