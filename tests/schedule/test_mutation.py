from random import Random

import pytest

import budwood as bw
from budwood.schedule.mutation import perturb

NUMBERS = [
    bw.uniform(0, 1),
    bw.uniform(-1, 1, step=0.1),
    bw.loguniform(1e-6, 1),
    bw.integer(0, 2),
    bw.integer(16, 256, step=16),
    bw.integer(1, 1000, log=True),
    bw.normal(0, 1),
    bw.normal(0, 1, step=2),
]


@pytest.mark.parametrize("distribution", NUMBERS, ids=repr)
def test_a_mutation_moves_a_number_within_its_bounds_and_type(distribution):
    rng = Random(0)
    ends = [distribution.from_unit(unit) for unit in (0, 0.5, 1)]
    for value in ends * 20 + [distribution.sample(rng) for _ in range(200)]:
        moved = perturb(distribution, value, 0.1, rng)
        assert moved != value and type(moved) is type(value)
        assert distribution.locate(moved) == moved


def test_a_log_scale_moves_by_factors():
    rng, distribution = Random(0), bw.loguniform(1e-10, 1)
    factors = [perturb(distribution, 1e-8, 0.1, rng) / 1e-8 for _ in range(100)]
    assert all(3 < max(factor, 1 / factor) < 32 for factor in factors)
    assert min(factors) < 1 < max(factors)


def test_numbers_move_to_a_neighbour_and_other_options_anywhere():
    rng = Random(0)
    assert {perturb(bw.choice([64, 16, 128, 32]), 3, 0.1, rng) for _ in range(50)} == {0, 1}
    assert {perturb(bw.choice(["a", "b", None, (1,)]), 3, 0.1, rng) for _ in range(50)} == {0, 1, 2}


def test_a_new_branch_gets_its_own_values(tune):
    def fn(config):
        for _ in bw.steps(4, state={}):
            bw.report(loss=0)

    branches = [{"name": "adam"}, {"name": "sgd", "momentum": bw.uniform(0, 1)}]
    run = tune(
        fn,
        {"optimizer": bw.choice(branches)},
        scheduler=bw.PBT(population=2, interval=1, exploit=False),
    )
    optimizers = [config["optimizer"] for _, config in run.trials[-1].schedule]
    assert {tuple(optimizer) for optimizer in optimizers} == {("name",), ("name", "momentum")}
