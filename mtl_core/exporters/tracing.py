"""Tracing NumPy code into ONNX nodes, so that an export runs the very postprocessing that the pyfunc runs.

Axis 0 is the batch. Traced code must treat its rows alike, and can neither branch on a traced value nor
convert it with `np.asarray`.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray
from onnx.helper import np_dtype_to_tensor_dtype

from mtl_core.inference.graphs.builder import OnnxGraphBuilder
from mtl_core.inference.hierarchy import compute_group_max
from mtl_core.inference.task import Indices

_OPERATORS: dict[np.ufunc, str] = {
    np.absolute: "Abs",
    np.add: "Add",
    np.divide: "Div",
    np.equal: "Equal",
    np.exp: "Exp",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.log: "Log",
    np.matmul: "MatMul",
    np.maximum: "Max",
    np.minimum: "Min",
    np.multiply: "Mul",
    np.negative: "Neg",
    np.sign: "Sign",
    np.sqrt: "Sqrt",
    np.subtract: "Sub",
}
# ONNX Runtime has no float64 kernel for these.
_DECOMPOSITIONS: dict[np.ufunc, Callable[[Any], Any]] = {
    np.sinh: lambda x: (np.exp(x) - np.exp(-x)) / 2,
    np.arcsinh: lambda x: np.sign(x) * np.log(abs(x) + np.sqrt(x * x + 1)),
}


class TracedArray(NDArrayOperatorsMixin):
    """A value of an ONNX graph that acts as a NumPy array. `example`, one row, has its dtype and shape."""

    def __init__(self, builder: OnnxGraphBuilder, name: str, example: NDArray[Any]) -> None:
        self.builder, self.name, self.example = builder, name, example
        self.dtype, self.shape, self.ndim = example.dtype, example.shape, example.ndim

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"The traced value {self.name} has no data. Use only NumPy functions on it.")

    __bool__ = __array__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc in _DECOMPOSITIONS:
            return _DECOMPOSITIONS[ufunc](*inputs)
        if ufunc not in _OPERATORS or method != "__call__" or kwargs:
            return NotImplemented
        with np.errstate(all="ignore"):
            example = ufunc(*map(_get_example, inputs))
        return self.add_node(_OPERATORS[ufunc], example, *self._promote(inputs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.where:
            condition, *choices = args
            example = np.where(*map(_get_example, args))
            return self.add_node("Where", example, condition, *self._promote(choices))
        if function is np.interp and not kwargs:  # a sum of ramps between strictly ascending knots
            knots, values = (np.asarray(argument, np.float64) for argument in args[1:])
            return values[0] + ((self[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1) @ np.diff(values)
        if function is np.concatenate and kwargs == {"axis": 1}:
            example = np.concatenate(list(map(_get_example, args[0])), axis=1)
            return self.add_node("Concat", example, *self._promote(args[0]), axis=1)
        if function is np.split and kwargs == {"axis": 1}:
            return [self[:, start:end] for start, end in pairwise([0, *args[1], self.shape[1]])]
        if function is np.take_along_axis and kwargs == {"axis": 1} and args[1] is self:
            (table,) = args[0]  # one constant row
            return self.add_node("Gather", table[self.example], table, self)
        return NotImplemented

    def __getitem__(self, key: tuple[slice, Any]) -> Self:
        """Select columns with `[:, index]`, or add an axis with `[:, None]`."""
        rows, columns = key
        if rows != slice(None):
            raise TypeError(f"The row index is {rows}; expected all rows.")
        if columns is None:
            return self.add_node("Unsqueeze", self.example[key], self, np.array([1], np.int64))
        indices = np.arange(self.shape[1], dtype=np.int64)[columns]
        return self.add_node("Gather", self.example[key], self, indices, axis=1)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Self:
        if self.dtype == dtype:
            return self
        example = np.zeros(self.shape, dtype)
        return self.add_node("Cast", example, self, to=np_dtype_to_tensor_dtype(example.dtype))

    def clip(self, minimum: float, maximum: float) -> Any:
        return np.minimum(np.maximum(self, minimum), maximum)

    def max(self, axis: int, keepdims: bool = False) -> Self:
        example = np.maximum.reduce(self.example, axis, keepdims=keepdims)
        return self.add_node("ReduceMax", example, self, np.array([axis], np.int64), keepdims=keepdims)

    def argmax(self, axis: int, keepdims: bool = False) -> Self:
        example = np.zeros_like(np.maximum.reduce(self.example, axis, keepdims=keepdims), np.int64)
        return self.add_node("ArgMax", example, self, axis=axis, keepdims=keepdims)

    def add_node(self, operator: str, example: NDArray[Any], *inputs: Any, **attributes: Any) -> Self:
        """Add a node to this value's graph, and return its output."""
        names = (value.name if isinstance(value, TracedArray) else value for value in inputs)
        return type(self)(self.builder, self.builder.add_node(operator, *names, **attributes), example)

    @staticmethod
    def _promote(operands: Sequence[Any]) -> list[Any]:
        """Convert the operands to their common dtype, which ONNX never does implicitly."""
        dtype = np.result_type(*map(_get_example, operands))
        return [
            value.astype(dtype) if isinstance(value, TracedArray) else np.asarray(value, dtype)
            for value in operands
        ]


@compute_group_max.register
def _trace_group_max(values: TracedArray, groups: Indices, group_count: int) -> Any:
    add_node = values.builder.add_node
    row_count = add_node("Shape", values.name, end=1)

    def repeat_row(row: NDArray[Any]) -> str:
        return add_node("Expand", row, add_node("Concat", row_count, np.ones(1, np.int64), axis=0))

    initial = np.full((1, group_count), -np.inf, values.dtype)
    inputs = repeat_row(initial), repeat_row(groups.astype(np.int64)), values
    return values.add_node("ScatterElements", initial, *inputs, axis=1, reduction="max")


def _get_example(value: Any) -> Any:
    """Return an operand for NumPy. A Python scalar stays one, so that it doesn't promote an array."""
    if isinstance(value, TracedArray):
        return value.example
    return value if np.isscalar(value) else np.asarray(value)
