"""The polar factor, and the nearest rotation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from helpers import (
    central_difference,
    gaussian,
    on_both_backends,
    orthonormal,
    relative_error,
    with_singular_values,
)
from jax.test_util import check_grads
from scipy.spatial.transform import Rotation

import jaxdecomp as jd


@on_both_backends
@pytest.mark.parametrize("shape", [(60, 20), (20, 20), (3, 7)])
def test_matches_scipy_and_is_zero_along_null_directions(shape, dtype):
    n, eps = min(shape), np.finfo(dtype).eps
    for condition in (1, 30, 1e4):
        a = with_singular_values(shape, np.geomspace(1, condition, n), dtype)
        expected = scipy.linalg.polar(a.astype(complex))[0]
        for scale in (1, 1e-25, 1e25):
            assert relative_error(jd.polar(a * scale), expected) < eps * (30 + 2 * condition)
    low = with_singular_values(shape, np.array([5, 1]), dtype)
    assert relative_error(jd.polar(low), with_singular_values(shape, np.ones(2), dtype)) < 100 * eps
    assert not jd.polar(0 * low).any()

    graded = gaussian(shape, dtype) * np.geomspace(1, 1e9, n).reshape(
        (1, -1) if shape[0] >= shape[1] else (-1, 1)
    )
    assert np.allclose(np.linalg.svdvals(np.asarray(jd.polar(graded.astype(dtype)))), 1, atol=1e-4)


@pytest.mark.parametrize(("shape", "kind"), [((12, 10), complex), ((3, 3), float), ((2, 4), float)])
def test_two_derivatives_at_a_tie(shape, kind, x64):
    a = with_singular_values(shape, np.append(3, np.ones(min(shape) - 1)), kind)
    check_grads(jax.jit(jd.polar), (a,), order=2, modes=("fwd", "rev"), eps=1e-6)


@pytest.mark.parametrize("shape", [(6, 6), (30, 12)])
def test_rows_and_columns_in_other_units_keep_their_slopes(shape):
    a, weight = gaussian((2, *shape), "f")
    gradient = jax.jit(jax.grad(lambda a, units: jnp.sum(jd.polar(units * a) * weight)))
    for index in (np.s_[0], np.s_[2:4], np.s_[:, 1]):
        units = np.ones(shape, "f")
        units[index] = 1e6
        u, s, vh = np.linalg.svd((units * a).astype(float))
        core, n = u.T @ weight @ vh.T, len(s)
        core = np.vstack([(core[:n] - core[:n].T) / (s[:, None] + s), core[n:] / s])
        assert relative_error(gradient(a, units), units * (u @ core @ vh)) < 1e-4


def test_the_derivative_along_matrices_of_a_lower_rank(x64):
    factor = jax.jit(lambda x: jd.polar(x[:, :2] @ x[:, 2:].T))
    check_grads(factor, (gaussian((5, 4)),), order=1, eps=1e-6)
    assert not jax.grad(lambda a: jd.polar(a).sum())(np.zeros((5, 5))).any()


def test_kabsch_for_planar_and_mirrored_points(x64):
    points = gaussian((300, 6, 3))
    points[::2, :, 2] = 0
    targets = points @ orthonormal(3, 3) + 0.1 * gaussian(points.shape, seed=1)
    targets[::3] *= -1

    def scipys(targets):
        found = [Rotation.align_vectors(*pair)[0] for pair in zip(targets, points, strict=True)]
        return Rotation.concatenate(found).as_matrix()

    ours = jax.jit(lambda targets: jd.polar(targets.mT @ points, proper=True))
    change = gaussian(points.shape, seed=2)
    found, slope = jax.jvp(ours, (targets,), (change,))
    np.testing.assert_allclose(found, scipys(targets), atol=1e-12)
    assert relative_error(slope, central_difference(scipys, targets, change, 1e-6)) < 1e-6


def test_a_rotation_at_any_rank(x64):
    nearest = jax.jit(lambda a: jd.polar(a, proper=True))
    check_grads(nearest, (with_singular_values((5, 5), np.array([2, 1, 1, 1])),), order=2)
    for a in (np.zeros((5, 5)), np.ones((5, 5)), -np.eye(5)):
        rotation, pull = jax.vjp(nearest, a)
        assert np.allclose(rotation.T @ rotation, np.eye(5)) and np.linalg.det(rotation) > 0
        assert np.abs(pull(gaussian((5, 5)))[0]).max() < 10


def test_misuse():
    for a in (np.ones((3, 2)), 1j * np.eye(2)):
        with pytest.raises(ValueError, match="real and square"):
            jd.polar(a, proper=True)
    batch = np.stack([2 * np.eye(3), np.full((3, 3), np.inf)])
    with pytest.raises(ValueError, match="NaN or Inf"):
        jd.polar(batch)
    found = jax.jit(jd.polar)(batch)
    assert np.allclose(found[0], np.eye(3)) and jnp.isnan(found[1]).all()
