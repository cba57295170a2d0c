"""SIMD arithmetic on a tile of `TILE_BINS` consecutive frequency bins.

A kernel wraps each array whose last axis is a tile in `as_tiles`. Indexing all the other axes then
yields the tile as one `simd` vector, which the functions below accept too. A scalar loop over so
few bins is dominated by its overhead, and is slow to compile. A whole tile occupies every vector
register, so matrix algebra works on one subtile at a time.

Each function has a numpy body, which runs with the JIT disabled, and an LLVM implementation.
In numpy a tile is a view, so a kernel must neither overwrite a tile that a variable still refers
to, nor modify a tile through a variable.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from streambss._kernels.simd import Call, Vector, define
from streambss.block import Array

TILE_BINS = 128
SUBTILE_COUNT = 4
F32 = np.float32

_SUBTILE_BINS = TILE_BINS // SUBTILE_COUNT
# (5, TILE_BINS): the indices of each bin's neighbourhood, mirrored at the edges of the tile.
_NEIGHBOR_INDICES = np.lib.stride_tricks.sliding_window_view(
    np.pad(np.arange(TILE_BINS), 2, "symmetric"), TILE_BINS
)


def as_tiles(array: Array) -> Array:
    """View a C-contiguous array of shape (..., TILE_BINS) as an array of tiles.

    The view holds no reference, so `array` must be an argument or a result of the kernel.
    """
    return array


def get_subtiles(tiles: Array, index: int) -> Array:
    """View subtile `index`, below `SUBTILE_COUNT`, of every tile."""
    return tiles[..., index * _SUBTILE_BINS : (index + 1) * _SUBTILE_BINS]


def allocate_tiles(shape: tuple[int, ...]) -> Array:
    """Allocate uninitialized float32 tiles on the stack."""
    return np.full((*shape, TILE_BINS), np.nan, F32)


def allocate_subtiles(shape: tuple[int, ...]) -> Array:
    """Allocate uninitialized float32 subtiles on the stack."""
    return np.full((*shape, _SUBTILE_BINS), np.nan, F32)


def allocate_float64_subtiles(shape: tuple[int, ...]) -> Array:
    """Allocate uninitialized float64 subtiles on the stack."""
    return np.full((*shape, _SUBTILE_BINS), np.nan)


def sqrt_bins(tile: Array) -> Array:
    return np.sqrt(tile)


def sum_bins(tile: Array) -> float:
    return float(tile.sum())


def to_float32(tile: Array) -> Array:
    return tile.astype(F32)


def smooth_bins(tile: Array) -> Array:
    """Return the moving average over five bins, with the tile mirrored at its edges."""
    return np.asarray(tile[_NEIGHBOR_INDICES].mean(axis=0))


def to_complex(real: Array, imaginary: Array) -> Array:
    """Return a complex64 tile. It can be stored, but supports no arithmetic."""
    return real + 1j * imaginary


class _TileArray(types.Type):
    """The numba type of an array of tiles, which are `stride` times their own length apart."""

    def __init__(self, tile: Vector, ndim: int, stride: int = 1) -> None:
        self.tile, self.ndim, self.stride = tile, ndim, stride
        super().__init__(f"TileArray({tile}, {ndim}, {stride})")


@extending.register_model(_TileArray)
class _TileArrayModel(extending.models.StructModel):
    def __init__(self, manager: Any, value_type: _TileArray) -> None:
        data, shape = types.CPointer(value_type.tile), types.UniTuple(types.intp, value_type.ndim)
        super().__init__(manager, value_type, [("data", data), ("shape", shape)])


def _unpack_integers(call: Call, index: int) -> list[Any]:
    value_type, value = call.kinds[index], call.values[index]
    is_tuple = isinstance(value_type, types.BaseTuple)
    values = cgutils.unpack_tuple(call.builder, value) if is_tuple else [value]
    pairs = zip(values, value_type if is_tuple else [value_type], strict=True)
    return [call.context.cast(call.builder, *pair, types.intp) for pair in pairs]


def _unpack_array(call: Call) -> tuple[Any, list[Any]]:
    """Return the address and shape of the first argument."""
    data, shape = cgutils.unpack_tuple(call.builder, call.values[0], 2)
    return data, cgutils.unpack_tuple(call.builder, shape)


def _index_array(call: Call) -> tuple[Any, list[Any]]:
    """Return the address and shape of the first argument, indexed by the second."""
    (data, shape), index, offset = _unpack_array(call), _unpack_integers(call, 1), cgutils.intp_t(0)
    for axis, length in enumerate([*shape, cgutils.intp_t(call.kinds[0].stride)]):
        offset = call.builder.mul(offset, length)
        offset = call.builder.add(offset, index[axis]) if axis < len(index) else offset
    return call.builder.gep(data, [offset], inbounds=True), shape[len(index) :]


def _pack_array(call: Call, data: Any, shape: list[Any], offset: Any = None) -> Any:
    data = call.builder.bitcast(data, call.result.tile.vector.as_pointer())
    data = call.builder.gep(data, [offset or cgutils.intp_t(0)], inbounds=True)
    return cgutils.make_anonymous_struct(
        call.builder, [data, cgutils.pack_array(call.builder, shape)]
    )


def _infer_item_type(value_type: Any, index: Any) -> Any:
    if not isinstance(value_type, _TileArray):
        return None
    remaining_ndim = value_type.ndim - (len(index) if isinstance(index, types.BaseTuple) else 1)
    return (
        _TileArray(value_type.tile, remaining_ndim, value_type.stride)
        if remaining_ndim
        else value_type.tile
    )


def _infer_view_type(array: Any) -> Any:
    return (
        _TileArray(Vector(array.dtype, TILE_BINS), array.ndim - 1) if array.layout == "C" else None
    )


@define(as_tiles, _infer_view_type)
def _build_view(call: Call) -> Any:
    array = call.context.make_array(call.kinds[0])(call.context, call.builder, call.values[0])
    return _pack_array(call, array.data, cgutils.unpack_tuple(call.builder, array.shape)[:-1])


@define(
    get_subtiles,
    lambda value_type, index: _TileArray(
        Vector(value_type.tile.dtype, _SUBTILE_BINS), value_type.ndim, SUBTILE_COUNT
    ),
)
def _build_subtiles(call: Call) -> Any:
    return _pack_array(call, *_unpack_array(call), _unpack_integers(call, 1)[0])


@define(allocate_tiles, lambda shape: _TileArray(Vector(types.float32, TILE_BINS), len(shape)))
@define(
    allocate_subtiles, lambda shape: _TileArray(Vector(types.float32, _SUBTILE_BINS), len(shape))
)
@define(
    allocate_float64_subtiles,
    lambda shape: _TileArray(Vector(types.float64, _SUBTILE_BINS), len(shape)),
)
def _build_allocation(call: Call) -> Any:
    count, shape = cgutils.intp_t(call.result.tile.width), _unpack_integers(call, 0)
    for length in shape:
        count = call.builder.mul(count, length)
    data = call.builder.alloca(call.result.tile.scalar, count)
    data.align = 64
    return _pack_array(call, data, shape)


@define(
    len,
    lambda value_type: types.intp if isinstance(value_type, _TileArray) else None,
    (_TileArray,),
)
def _build_len(call: Call) -> Any:
    return call.builder.extract_value(call.values[0], [1, 0])


@define(operator.getitem, _infer_item_type, (_TileArray, types.Any))
def _build_load(call: Call) -> Any:
    data, shape = _index_array(call)
    return _pack_array(call, data, shape) if shape else call.builder.load(data, align=4)


@define(
    operator.setitem,
    lambda value_type, index, value: (
        types.none if isinstance(_infer_item_type(value_type, index), Vector) else None
    ),
    (_TileArray, types.Any, types.Any),
)
def _build_store(call: Call) -> Any:
    call.builder.store(call.vector(2, call.kinds[0].tile), _index_array(call)[0], align=4)
    return call.context.get_dummy_value()


@define(sqrt_bins, lambda tile: tile)
def _build_sqrt(call: Call) -> Any:
    name = f"llvm.sqrt.v{call.result.width}f{call.result.dtype.bitwidth}"
    function_type = ir.FunctionType(call.result.vector, [call.result.vector])
    function = cgutils.get_or_insert_function(call.builder.module, function_type, name)
    return call.builder.call(function, call.values)


@define(sum_bins, lambda tile: tile.dtype)
def _build_sum(call: Call) -> Any:
    sums = call.values[0]
    while sums.type.count > 1:
        halves = np.arange(sums.type.count).reshape(2, -1)
        sums = call.builder.fadd(*(call.pick(half, sums) for half in halves))
    return call.builder.extract_element(sums, cgutils.int32_t(0))


@define(to_float32, lambda tile: Vector(types.float32, tile.width))
def _build_float32(call: Call) -> Any:
    return call.vector(0, call.result)


@define(smooth_bins, lambda tile: tile)
def _build_smoothing(call: Call) -> Any:
    sums, *others = (call.pick(indices, call.values[0]) for indices in _NEIGHBOR_INDICES)
    for other in others:
        sums = call.builder.fadd(sums, other)
    return call.builder.fmul(sums, sums.type([1 / len(_NEIGHBOR_INDICES)] * TILE_BINS))


@define(to_complex, lambda real, imaginary: Vector(types.complex64, real.width))
def _build_complex(call: Call) -> Any:
    return call.pick(np.arange(2 * call.result.width).reshape(2, -1).T.ravel(), *call.values)
