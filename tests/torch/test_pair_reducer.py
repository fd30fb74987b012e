"""The sum that two ranks leave pending."""

import pickle

import torch

from budwood.torch.reducers.pair import PendingSum


def test_a_rank_that_has_missed_a_sum_gets_the_same_bits_as_a_tensor():
    first, second = torch.rand(2, 3, 5)
    pending = PendingSum(first, second, postscale=0.3)
    received = pickle.loads(pickle.dumps(pending))
    assert torch.equal(received, (first + second) * 0.3)
    assert torch.equal(received, pending.write_into(torch.empty(5, 3).T))
