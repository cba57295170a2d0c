"""Vectors as values in kernels, for the loops that numba would leave scalar or start slowly.

A vector takes + - * / with another or with a number. The bodies of the functions that are given to
`define` say what they mean in numpy, and are what runs with the compiler off.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils


def larger(one: Any, other: Any) -> Any:
    """Of vectors or floats that are not NaN. A running `max` would not be vectorised."""
    return np.maximum(one, other)


def smaller(one: Any, other: Any) -> Any:
    return np.minimum(one, other)


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        self.scalar = ir.DoubleType() if dtype == types.float64 else ir.FloatType()
        self.vector = ir.VectorType(self.scalar, width * (2 if dtype == types.complex64 else 1))
        super().__init__(f"Vector({dtype}, {width})")


@extending.register_model(Vector)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, kind.vector)


class Call:
    """A call that is being compiled: its arguments' types and values, and the type to return."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.values = context, builder, values
        self.kinds, self.result = signature.args, signature.return_type

    def vector(self, n: int, wanted: Vector) -> Any:
        """Argument `n`, a vector or a number, as a vector of this type."""
        kind, value = self.kinds[n], self.values[n]
        if not isinstance(kind, Vector):
            number = self.context.cast(self.builder, value, kind, wanted.dtype)
            first = self.builder.insert_element(wanted.vector(None), number, cgutils.int32_t(0))
            return self.pick([0] * wanted.width, first)
        convert = self.builder.fpext if wanted.dtype == types.float64 else self.builder.fptrunc
        return value if kind == wanted else convert(value, wanted.vector)

    def pick(self, places: Any, first: Any, second: Any = None) -> Any:
        mask = ir.VectorType(cgutils.int32_t, len(places))(np.asarray(places).tolist())
        return self.builder.shuffle_vector(first, second or first, mask)


def define(function: Any, typer: Any, *patterns: tuple[Any, ...]) -> Callable[[Any], Any]:
    """Teach numba a function. `typer` gives its result's type, or None for other arguments."""

    def register(build: Callable[[Call], Any]) -> Any:
        extending.type_callable(function)(lambda context: typer)
        for pattern in patterns or [(types.VarArg(types.Any),)]:
            extending.lower_builtin(function, *pattern)(lambda *call: build(Call(*call)))
        return build

    return register


def _wider(first: Any, second: Any) -> Any:
    vectors = [kind for kind in (first, second) if isinstance(kind, Vector)]
    return max(vectors, key=lambda kind: kind.dtype.bitwidth, default=None)


def _binary(function: Any, instruction: str) -> None:
    @define(function, _wider, (Vector, types.Any), (types.Number, Vector))
    def build(call: Call) -> Any:
        a, b = (call.vector(n, call.result) for n in (0, 1))
        if instruction in "<>":
            return call.builder.select(call.builder.fcmp_ordered(instruction, a, b), a, b)
        return getattr(call.builder, instruction)(a, b)


for _name, _instruction in dict(add="fadd", sub="fsub", mul="fmul", truediv="fdiv").items():
    _binary(getattr(operator, _name), _instruction)
    _binary(getattr(operator, f"i{_name}"), _instruction)
_binary(larger, ">")
_binary(smaller, "<")


def _floats(first: Any, second: Any) -> Any:
    return first if first == second and isinstance(first, types.Float) else None


@define(larger, _floats, (types.Float, types.Float))
def _larger_float(call: Call) -> Any:
    number = call.values[0].type
    kind = ir.FunctionType(number, [number, number])
    maximum = call.builder.module.declare_intrinsic("llvm.maxnum", [number], kind)
    return call.builder.call(maximum, call.values, fastmath=("nnan", "nsz"))
