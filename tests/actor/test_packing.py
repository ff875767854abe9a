import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megatron_alive.actor.packing import pack
from megatron_alive.objective.samples import Sample, WeightedSample
from megatron_alive.objective.terms import LossTerm

# Three ids, so that sequences often share a start, or are one another's prefix.
IDS = st.lists(st.integers(1, 3), min_size=1, max_size=7)
SEQUENCES = st.lists(st.tuples(IDS, IDS), max_size=12)


def weighted(sequences):
    """Each sample's weight is its number, and the terms alternate."""
    items = []
    for number, (prompt, response) in enumerate(sequences):
        term = LossTerm("fcp" if number % 2 else "solver")
        sample = Sample(0, term.name, np.array(prompt, np.int32), np.array(response, np.int32))
        items.append(WeightedSample(sample, term, number))
    return items


def numbers_and_lengths(row):
    for part in row.terms:
        assert part.loss_weights.tolist() == list(part.numbers)
        assert {number % 2 for number in part.numbers} == {part.term.name == "fcp"}
        assert len(row.labels[part.tokens]) == part.lengths.sum()
        yield from zip(part.numbers, part.lengths, strict=True)


def seen_by(row, token):
    return [earlier for earlier in range(token + 1) if row.reach[earlier] > token]


@given(SEQUENCES, st.integers(1, 40), st.integers(1, 4), st.integers(1, 4))
def test_each_response_token_is_predicted_once_from_exactly_its_own_past(sequences, cap, ranks, multiple):
    found = []
    for row in (row for share in pack(weighted(sequences), cap, ranks, multiple, 100) for row in share):
        tokens = iter(zip(row.sources, row.labels, strict=True))
        for number, length in numbers_and_lengths(row):
            prompt, response = sequences[number]
            found.append(number)
            assert length == len(response)
            for place in range(length):
                source, label = next(tokens)
                past = seen_by(row, source)
                assert [*row.tokens[past], label] == prompt + response[: place + 1]
                assert list(row.positions[past]) == list(range(len(past)))
    assert sorted(found) == list(range(len(sequences)))


@given(SEQUENCES, st.integers(1, 40), st.integers(1, 4), st.integers(1, 4))
def test_ranks_get_equally_many_rows_that_are_padded_and_within_the_cap(sequences, cap, ranks, multiple):
    shares = pack(weighted(sequences), cap, ranks, multiple, 100)
    assert len(shares) == ranks
    assert len({len(share) for share in shares}) == 1
    for row in (row for share in shares for row in share):
        assert len(row.tokens) > 0 == len(row.tokens) % multiple
        longest = max([sum(map(len, sequences[number])) for number, _ in numbers_and_lengths(row)], default=1)
        assert len(row.tokens) <= max(cap, longest + multiple - 1)


@given(SEQUENCES.filter(bool))
def test_one_row_holds_every_distinct_prefix_once(sequences):
    ((row,),) = pack(weighted(sequences), 1000, 1, 1, 100)
    inputs = [(prompt + response)[:-1] for prompt, response in sequences]
    assert len(row.tokens) == len({tuple(ids[: end + 1]) for ids in inputs for end in range(len(ids))})


def test_ranks_get_like_costs_from_sequences_of_very_unlike_lengths():
    rng = np.random.default_rng(0)
    sequences = [([n], rng.integers(0, 99, int(rng.lognormal(5, 0.8))).tolist()) for n in range(400)]
    shares = pack(weighted(sequences), 4096, 4, 1, 500)
    costs = [sum(len(row.tokens) + row.positions.sum() / 500 for row in share) for share in shares]
    assert max(costs) < 1.05 * np.mean(costs)
