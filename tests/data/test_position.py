from itertools import product

from budwood.data.position import batch_part, part


def test_only_a_short_batch_goes_to_fewer_ranks():
    for batch_size, size in product(range(1, 20), range(1, 6)):
        for length in range(1, batch_size + 1):
            slices = [batch_part(length, rank, size, batch_size=batch_size) for rank in range(size)]
            samples = [range(length)[each] for each in slices]
            assert [sample for own in samples for sample in own] == list(range(length))
            if 1 < length < 2 * size <= batch_size:
                assert {len(own) for own in samples} <= {0, 2, 3}
            else:
                assert slices == [part(length, rank, size) for rank in range(size)]
