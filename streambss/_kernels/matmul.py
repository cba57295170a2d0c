"""Matrix products with a short dimension, on which BLAS spends most of its time packing."""

from typing import Any

import numpy as np
from numba import types

from streambss._kernels.jit import jit_kernel, jit_subroutine
from streambss._kernels.simd import Call, Vector, define
from streambss.block import Array

VECTOR_WIDTH = 8
# BLAS is faster than `multiply_flat` beyond this inner dimension, and than the loops of
# `compute_inner_products` beyond this row count.
MAX_LOOP_DEPTH, MAX_LOOP_ROWS = 64, 24


def _load_vector(flat: Array, index: int) -> Array:
    return np.asarray(flat[index + np.arange(VECTOR_WIDTH)])


def _store_vector(flat: Array, index: int, vector: Array) -> None:
    flat.put(index + np.arange(VECTOR_WIDTH), vector)


def _create_zeros(template: Array) -> Array:
    return np.zeros(VECTOR_WIDTH, template.dtype)


def _build_address(call: Call) -> Any:
    array = call.context.make_array(call.kinds[0])(call.context, call.builder, call.values[0])
    vector = Vector(call.kinds[0].dtype, VECTOR_WIDTH).vector
    return call.builder.bitcast(call.builder.gep(array.data, [call.values[1]]), vector.as_pointer())


@define(_load_vector, lambda flat, index: Vector(flat.dtype, VECTOR_WIDTH))
def _build_load(call: Call) -> Any:
    return call.builder.load(_build_address(call), align=1)


@define(_store_vector, lambda flat, index, vector: types.none)
def _build_store(call: Call) -> Any:
    call.builder.store(call.values[2], _build_address(call), align=1)
    return call.context.get_dummy_value()


@define(_create_zeros, lambda template: Vector(template.dtype, VECTOR_WIDTH))
def _build_zeros(call: Call) -> Any:
    return call.result.vector(None)


@jit_subroutine
def multiply_flat(
    left: Array, right: Array, out: Array, rows: int, depth: int, columns: int
) -> None:
    """Compute ``out = left @ right`` for flattened matrices of one dtype.

    The rows of `right` are padded to whole vectors. Those of `out` are not: a store past the end of
    a row is overwritten afterwards, so `out` needs `VECTOR_WIDTH` spare elements at its end.
    """
    stride = len(right) // depth
    for j in range(stride - VECTOR_WIDTH, -1, -VECTOR_WIDTH):
        for i in range(0, rows, 4):
            k, m, n = min(i + 1, rows - 1), min(i + 2, rows - 1), min(i + 3, rows - 1)
            a = b = c = d = _create_zeros(out)
            for step in range(depth):
                vector = _load_vector(right, step * stride + j)
                a = a + left[np.uint64(i * depth + step)] * vector
                b = b + left[np.uint64(k * depth + step)] * vector
                c = c + left[np.uint64(m * depth + step)] * vector
                d = d + left[np.uint64(n * depth + step)] * vector
            _store_vector(out, i * columns + j, a)
            _store_vector(out, k * columns + j, b)
            _store_vector(out, m * columns + j, c)
            _store_vector(out, n * columns + j, d)


def compute_inner_products(rows: Array, count: int, part_count: int = 1) -> Array:
    """Return ``rows[:count] @ rows.T`` for equal parts of the columns, as (parts, count, rows)."""
    products = np.empty((part_count, count, len(rows)), rows.dtype)
    if count <= MAX_LOOP_ROWS:
        _accumulate_inner_products(rows, products)
        return products
    parts = rows[:, : rows.shape[1] // part_count * part_count]
    parts = parts.reshape(len(rows), part_count, -1).swapaxes(0, 1)
    first, rest = parts[:, :count], parts[:, count:]
    products[..., :count], products[..., count:] = first @ first.mT, first @ rest.mT
    return products


@jit_kernel
def _accumulate_inner_products(rows: Array, products: Array) -> None:
    """Compute the upper triangle in tiles of 2 x 4 rows, which fill the registers."""
    part_count, count, width = products.shape
    size = rows.shape[1] // part_count
    for part in range(part_count):
        out, begin = products[part], np.uint64(part * size)
        for i in range(0, count, 2):
            h = min(i + 1, count - 1)
            for j in range(i, width, 4):
                k, m, n = min(j + 1, width - 1), min(j + 2, width - 1), min(j + 3, width - 1)
                ij = ik = im = in_ = hj = hk = hm = hn = rows.dtype.type(0)
                for step in range(size):
                    t = begin + np.uint64(step)  # An unsigned index needs no wraparound check.
                    a, b = rows[i, t], rows[h, t]
                    p, q, r, s = rows[j, t], rows[k, t], rows[m, t], rows[n, t]
                    ij, ik, im, in_ = ij + a * p, ik + a * q, im + a * r, in_ + a * s
                    hj, hk, hm, hn = hj + b * p, hk + b * q, hm + b * r, hn + b * s
                out[i, j], out[i, k], out[i, m], out[i, n] = ij, ik, im, in_
                out[h, j], out[h, k], out[h, m], out[h, n] = hj, hk, hm, hn
        for i in range(count):
            for j in range(i):
                out[i, j] = out[j, i]
