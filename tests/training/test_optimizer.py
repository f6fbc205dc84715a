import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from specjax.training.config import OptimizerSettings
from specjax.training.optimizer import create_optimizer, create_schedule, orthogonalize


@pytest.mark.parametrize(
    ("schedule", "at_70"), [("linear", 1 / 3), ("cosine", 0.25), ("constant", 1)]
)
def test_schedules_rise_and_fall(schedule, at_70):
    rate = create_schedule(
        OptimizerSettings(learning_rate=1, schedule=schedule, warmup=0.1), 100, 64
    )
    assert 0 < rate(0) < rate(5) < rate(10) == 1
    assert rate(70) == pytest.approx(at_70, abs=1e-6)


def test_the_default_rate_follows_the_optimizer_and_the_width():
    def peak(name, width):
        return create_schedule(OptimizerSettings(name=name, warmup=0), 10, width)(0)

    assert peak("muon", 4096) == pytest.approx(1e-3)
    assert peak("muon", 576) == pytest.approx(4.35e-3, rel=0.01)
    assert peak("adamw", 576) == pytest.approx(1.09e-3, rel=0.01)


@pytest.mark.parametrize("shape", [(96, 96), (96, 400), (400, 96)])
def test_bfloat16_keeps_the_direction_of_a_gradient_with_unequal_singular_values(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    gradient = jnp.asarray(left / np.arange(1, 97) @ right)
    exact, rounded = (
        np.asarray(jax.jit(orthogonalize, static_argnums=1)(gradient, dtype))
        / 0.2
        / max(shape) ** 0.5
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    assert np.linalg.norm(rounded - exact) < 0.12 * np.linalg.norm(exact)
    assert np.linalg.svd(rounded, compute_uv=False) == pytest.approx(0.95, abs=0.32)


def first_change(optimizer, weights, gradient):
    return jax.jit(lambda: optimizer.update(gradient, optimizer.init(weights), weights)[0])()


@jax.default_matmul_precision("highest")
def test_muon_is_optax_muon_on_matrices_and_adam_on_the_rest():
    rng = np.random.default_rng(0)
    shapes = {
        "tall": (12, 8),
        "taller": (12, 5),
        "wide": (4, 9),
        "norm": (8,),
        "markov_w1": (12, 4),
    }
    weights, gradient = (
        {name: jnp.asarray(rng.normal(size=shape)) for name, shape in shapes.items()} for _ in "ab"
    )
    settings = OptimizerSettings(weight_decay=0.1)
    ours = first_change(create_optimizer(settings, lambda _: 0.01, jnp.float32), weights, gradient)
    muon = optax.contrib.muon(0.01, weight_decay=0.1, consistent_rms=0.2)
    theirs = first_change(muon, weights, gradient)
    for name in ("tall", "taller", "wide"):
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)
    for name in ("norm", "markov_w1"):
        np.testing.assert_allclose(ours[name], -0.01 * np.sign(gradient[name]), atol=1e-6)
