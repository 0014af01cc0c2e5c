import numpy as np
import pytest

from forerun._tune.optimizer import MatrixSteps

RATE = 0.01


def singular_values_of_a_step(gradient):
    weight = np.zeros(gradient.shape, np.float32)
    MatrixSteps(weight).take(gradient.astype(np.float32), RATE)
    return np.linalg.svd(weight, compute_uv=False)


def test_a_step_is_about_orthogonal():
    gradient = np.random.default_rng(0).standard_normal((256, 768))
    assert singular_values_of_a_step(gradient) == pytest.approx(RATE, rel=0.1)


@pytest.mark.parametrize("rank", [1, 4])
def test_a_gradient_of_low_rank_makes_no_long_step(rank):
    draw = np.random.default_rng(0).standard_normal
    largest = singular_values_of_a_step(draw((256, rank)) @ draw((rank, 768)))[0]
    assert RATE < largest < 3.1 * RATE


def test_no_gradient_makes_no_step():
    assert not singular_values_of_a_step(np.zeros((8, 24))).any()
