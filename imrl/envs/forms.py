"""What one view holds, and how its raw values become the tensors that a policy reads."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, MultiCategorical, TensorSpec, Unbounded

from imrl.errors import ImrlError
from imrl.keys import path_of

_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class Form:
    """One array of a view, for one learner.

    Args:
        name: what an error calls it.
        shape: of the raw value.
        dtype: of the tensor.
        sizes, start: if it holds categories, how many there are and the first. Each is one number,
            or one for each entry.
        role: a `"reading"` is flattened, and its category becomes one-hot.
    """

    name: str
    shape: list[int]
    dtype: str
    sizes: Any = None
    start: Any = 0
    role: Literal["view", "reading"] = "view"

    def __post_init__(self) -> None:
        self._sizes, self._start = np.array(self.sizes or 0, np.uint64), np.array(self.start)

    def spec(self, each: tuple[int, ...]) -> TensorSpec:
        """The tensor's spec, for learners of the shape `each`."""
        shape, dtype = (*each, *self.shape), getattr(torch, self.dtype)
        if self.role == "reading":
            return Unbounded((*each, math.prod(self.shape) * (self.sizes or 1)), dtype=dtype)
        if isinstance(self.sizes, list):
            return MultiCategorical(self.sizes, shape, dtype=dtype, remove_singleton=False)
        if self.sizes or dtype is torch.bool:
            return Categorical(self.sizes or 2, shape, dtype=dtype)
        return Unbounded(shape, dtype=dtype)

    def encoded(self, value: Any, each: tuple[int, ...]) -> Tensor:
        """A checked copy of the raw `value`, which leads with `each`."""
        raw = as_array(value, self.name)
        if raw.shape != (*each, *self.shape):
            raise ImrlError(
                f"{self.name} has the shape {list(raw.shape[1:])}, but must have "
                f"{[*each[1:], *self.shape]}."
            )
        if raw.dtype.kind == "f":
            largest = float(np.abs(raw).max(initial=0))
            if not math.isfinite(largest):
                raise ImrlError(
                    f"{self.name} holds a number that is not finite. Give a missing reading a code "
                    "far from the real ones, as in lambda x: x.nan_to_num(9999)."
                )
            if largest > _LARGEST and self.dtype != "float64":
                raise ImrlError(f"{self.name} holds a number too large for float32: {largest:g}.")
        made = self._indices(raw) if self.sizes else raw
        if self.role == "reading":
            made = made[..., None] == np.arange(self.sizes) if self.sizes else made
            made = made.reshape(*each, -1)
        numbers = made.astype(self.dtype, order="C")
        if numbers.dtype.kind != "f" and made.dtype != numbers.dtype and (made != numbers).any():
            wanted = "only 0 and 1" if self.dtype == "bool" else f"integers that fit {self.dtype}"
            raise ImrlError(f"{self.name} must hold {wanted}: {raw}")
        return torch.from_numpy(numbers)

    def _indices(self, raw: np.ndarray) -> np.ndarray:
        indices = raw.astype(np.int64) - self._start
        fractional = raw.dtype.kind == "f" and (raw % 1).any()
        if fractional or (indices.view(np.uint64) >= self._sizes).any():
            last = (self._start + self.sizes - 1).tolist()
            raise ImrlError(f"{self.name} must hold integers from {self.start} to {last}: {raw}")
        return indices


Forms: TypeAlias = Form | dict[str, "Forms"]
Entries = dict[NestedKey, Any]


def as_array(value: Any, name: str) -> np.ndarray:
    """`value` as an array of numbers, which may share its memory."""
    try:
        array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
        array = np.array(array.tolist()) if array.dtype == object else array  # a table's mixed row
    except ValueError as error:
        raise ImrlError(f"{name} must be one array of a fixed shape: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ImrlError(f"{name} must hold numbers, not {value!r}.")
    return array


def is_dict(value: Any) -> bool:
    """Whether `value` has named parts."""
    return not isinstance(value, Tensor) and isinstance(value, Mapping | TensorDictBase)


def leaves(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each entry of nested dicts that is not itself one, with the path to it."""
    if not is_dict(tree):
        yield path, tree
        return
    for name, part in tree.items():
        yield from leaves(part, (*path, name) if isinstance(name, str) else (*path, *name))


def mapped(function: Any, tree: Any) -> Any:
    """Nested dicts like `tree`, with `function` of each of its other entries."""
    if isinstance(tree, dict):
        return {name: mapped(function, part) for name, part in tree.items()}
    return function(tree)


def spec_of(forms: Forms, each: tuple[int, ...]) -> TensorSpec:
    """The spec of a whole view."""
    if isinstance(forms, Form):
        return forms.spec(each)
    return Composite({name: spec_of(part, each) for name, part in forms.items()}, shape=each)


def encoded(forms: Forms, value: Any, each: tuple[int, ...], key: NestedKey) -> Entries:
    """Each tensor of the view at `key`, by its whole key."""
    if isinstance(forms, Form):
        return {key: forms.encoded(value, each)}
    parts = (encoded(forms[name], value[name], each, (*path_of(key), name)) for name in forms)
    return {key: tensor for part in parts for key, tensor in part.items()}


def batch_of_one(forms: Forms, value: Any, name: str) -> Any:
    """One environment's raw value of a view, with a batch dimension in front."""
    if isinstance(forms, Form):
        array = as_array(value, forms.name)
        return array.reshape(1, 1) if forms.shape == [1] and not array.ndim else array[None]
    parts = {str(at): each for at, each in enumerate(value)} if isinstance(value, tuple) else value
    parts = dict(parts.items()) if hasattr(parts, "items") else parts  # as a pandas row has
    if not is_dict(parts) or forms.keys() - parts.keys():
        raise ImrlError(f"{name} must be a dict with the keys {list(forms)}, not {value!r}.")
    return {key: batch_of_one(part, parts[key], f"{name}[{key!r}]") for key, part in forms.items()}
