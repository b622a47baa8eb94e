"""Metrics that show what an optimizer does to each layer. Name one as `train.metrics=layer_metrics.py:spectra`."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def for_each_matrix(measure, tree, matrix_axes):
    """Applies `measure` to each hidden weight, viewed as [layers, rows, columns]. Other parameters give None."""

    def measured(x, axes):
        if axes is None:
            return None
        rows, columns = (np.atleast_1d(side) % x.ndim for side in (axes.reduction_axis, axes.output_axis))
        last = np.arange(-len(rows) - len(columns), 0)
        sizes = [math.prod(x.shape[dim] for dim in side) for side in (rows, columns)]
        return measure(jnp.moveaxis(x, [*rows, *columns], last).reshape(-1, *sizes).astype("float32"))

    return jax.tree.map(measured, tree, matrix_axes)


def root_mean_square(matrices):
    return jnp.sqrt(jnp.einsum("lij,lij->l", matrices, matrices) / matrices[0].size)


def relative_singular_values(matrices):
    """Returns 32 of each matrix's singular values, evenly spaced from the largest down, as shares of the largest."""
    values = jax.lax.map(jnp.linalg.svdvals, matrices)  # a batched SVD can hang on CPU under jax 0.10.2
    chosen = np.linspace(0, values.shape[1] - 1, 32).round().astype(int)
    return values[:, chosen] / jnp.maximum(values[:, :1], 1e-30)


def sizes(params, grads, updates, matrix_axes):
    """One value for each layer of each weight. This is cheap enough for every step."""
    return {"update_size": for_each_matrix(root_mean_square, updates, matrix_axes)}


def spectra(params, grads, updates, matrix_axes):
    """Adds singular values, which are worth taking only every `train.metrics_every` steps."""
    return sizes(params, grads, updates, matrix_axes) | {
        "gradient_spectrum": for_each_matrix(relative_singular_values, grads, matrix_axes),
        "update_spectrum": for_each_matrix(relative_singular_values, updates, matrix_axes),
    }
