"""Conversion of the Python API's arguments to plain types. Other types raise BadInput with the accepted form."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from hpc.errors import BadInput
from reion.config.config import checked_prior
from reion.inference.prior import Prior

PRIOR_FORM = 'a dict with an entry for each parameter, such as {"a": [0, 1], "b": {"normal": [0, 1]}}'


def create_type_error(name: str, value: Any, expected_form: str) -> BadInput:
    return BadInput(f"{name} must be {expected_form}, but its type is {type(value).__name__}")


def convert_tensors(value: Any) -> Any:
    """Replace torch tensors with detached numpy arrays, recursively in mappings, lists and tuples."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().to_dense()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if isinstance(value, Mapping):
        return {key: convert_tensors(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_tensors(item) for item in value]
    return value


def convert_real_array(name: str, value: Any) -> np.ndarray:
    """Return `value` as a float array, with NaN for masked elements. `name` identifies it in error messages."""
    value = convert_tensors(value)
    try:
        array = np.asanyarray(value)
        if np.iscomplexobj(array):
            raise TypeError(f"its dtype is {array.dtype}")
        return np.asarray(np.ma.filled(array.astype(float), np.nan))
    except (TypeError, ValueError) as error:
        raise BadInput(f"{name} is not an array of numbers: {error}") from None


def convert_mapping(name: str, value: Any, expected_form: str) -> dict[str, Any]:
    """Return a mapping with string keys as a dict. None gives an empty dict."""
    if value is None:
        return {}
    # A pandas DataFrame is not a Mapping, but `dict` takes its columns.
    if not callable(getattr(value, "keys", None)):
        raise create_type_error(name, value, expected_form)
    entries = dict(value)
    for key in entries:
        if not isinstance(key, str):
            raise create_type_error(f"the key {key!r} of {name}", key, "a string")
    return entries


def convert_names(name: str, value: Any) -> tuple[str, ...]:
    """Return one string, or an iterable of strings, as a tuple."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for item in names:
        if not isinstance(item, str):
            raise create_type_error(f"each item of {name}", item, "a string")
    return names


def convert_integer(name: str, value: Any) -> int:
    """Return a non-negative Python, numpy or torch integer as an int."""
    try:
        integer = operator.index(value)
    except TypeError:
        raise create_type_error(name, value, "an integer") from None
    if integer < 0:
        raise BadInput(f"{name} = {integer} must not be negative")
    return integer


def convert_prior(prior: Any) -> dict[str, Any]:
    """Return the validated entries of a [prior] table. Distribution objects are rejected: they name no parameters."""
    entries = convert_mapping("prior", prior, PRIOR_FORM)
    if not entries:
        raise BadInput(f"prior = {prior!r} has no entries; it must be {PRIOR_FORM}")
    return checked_prior(convert_tensors(entries))


def convert_groups(groups: Any) -> np.ndarray:
    """Return the index (N,) of each simulation's label among the distinct labels in `groups`."""
    try:
        labels = np.asarray(convert_tensors(groups))
        indices = np.unique(labels, return_inverse=True)[1]
    except (TypeError, ValueError) as error:
        raise BadInput(f"groups must be an array (N,) of numbers or of strings: {error}") from None
    if labels.ndim == 0 or labels.size != len(labels):
        raise BadInput(f"groups has shape {labels.shape}; it must be (N,), with one label for each simulation")
    return indices.ravel()


def convert_theta(theta: Any, prior: Prior) -> np.ndarray:
    """Return values of the free parameters as an array (N, d).

    The columns of a dict, a table or a structured array are matched by name.
    """
    names = list(getattr(getattr(theta, "dtype", None), "names", None) or getattr(theta, "keys", tuple)())
    if any(isinstance(name, str) for name in names):
        if sorted(names, key=str) != sorted(prior.names):
            raise BadInput(f"theta names {names}, but the free parameters are {prior.names}")
        columns = {name: np.atleast_1d(convert_real_array(f"theta[{name!r}]", theta[name])) for name in prior.names}
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise BadInput(f"the columns of theta must have equal lengths, but their lengths are {lengths}")
        theta = np.column_stack(list(columns.values()))
    points = convert_real_array("theta", theta)
    if points.ndim < 2:
        points = points.reshape(-1, 1) if len(prior) == 1 else points.reshape(1, -1)
    if points.shape[1:] != (len(prior),) or not len(points):
        raise BadInput(f"theta has shape {points.shape}; it must be (N, {len(prior)}), for {prior.names}")
    if np.isnan(points).any():
        raise BadInput(f"theta is NaN or masked in row {np.isnan(points).any(1).argmax()}")
    return points
