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


def test_the_first_gradient_after_none_makes_no_long_step():
    weight = np.zeros((256, 768), np.float32)
    steps, draw = MatrixSteps(weight), np.random.default_rng(0).standard_normal
    for gradient in 0 * weight, 0 * weight, draw((256, 1)) @ draw((1, 768)):
        steps.take(gradient.astype(np.float32), RATE)
    assert RATE < np.linalg.norm(weight, 2) < 3.1 * RATE
