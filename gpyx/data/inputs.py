"""Reads `x`: at first with the parts that its columns play, and later to match what was read then."""

from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpyx.data.reading import read_table
from gpyx.data.schema import Kind, Schema, Table
from gpyx.guards.checks import require_finite

_ADVICE = ", or be listed in the covariates= or groups= of a model with a trend"

_LEVELS_SHOWN = 8


def read_inputs(x: Any, covariates: Any = None, groups: Any = None) -> Table:
    """Convert to a finite `(n, d)` tensor. A flat sequence is one column.

    `covariates` and `groups` each give a column or several, by name or by position.
    """
    return _checked(read_with_roles(x, "x", covariates, groups))


def read_with_roles(x: Any, name: str, covariates: Any, groups: Any) -> Table:
    """`read_inputs` without its checks of the values and their shape."""
    if covariates is None and groups is None:
        return read_table(x, name, advice=_ADVICE)
    fixed, random = _positions(x, covariates, "covariates"), _positions(x, groups, "groups")
    values, schema = read_table(x, name, (*fixed, *random), _ADVICE)
    schema = replace(schema, covariates=fixed, groups=random)
    if not schema.inputs:
        raise ValueError(
            f"Every column of {name} is a covariate or a group. Leave at least one for the kernel."
        )
    return Table(values, schema)


def new_inputs(x: Any, train_x: Tensor, schema: Schema | None) -> Tensor:
    """Convert inputs to predict at, `(t, d)`. The columns of a data frame are matched by name.

    Each column must be of the kind that it was in `schema`. A tensor can hold neither dates nor text, so it
    gives days, and positions among the levels. New levels of a group are numbered after the known ones.
    """
    d = train_x.shape[-1]
    schema = schema or Schema(None, [Kind.NUMBERS] * d)
    if schema.names and hasattr(x, "columns") and list(x.columns) != schema.names:
        if missing := [name for name in schema.names if name not in x.columns]:
            raise ValueError(f"x lacks the columns {missing}, which the model was built with.")
        x = x[schema.names]
    inputs, given = _checked(read_table(x, "x", (*schema.covariates, *schema.groups)))
    if len(inputs) and inputs.shape[-1] != d:
        raise ValueError(f"x has {inputs.shape[-1]} columns, but the model has {d}. Pass shape (rows, {d}).")
    if len(inputs) and not isinstance(x, Tensor):
        columns = [_matched(Table(inputs, given), position, schema) for position in range(d)]
        inputs = torch.stack(columns, -1)
    return inputs.to(train_x).reshape(len(inputs), d)


def without_unused_levels(table: Table) -> Table:
    """A level that no row has is unknown to the model, even if a categorical column lists it."""
    if not table.schema.levels:
        return table
    values, levels = table.values.clone(), {}
    for position, labels in table.schema.levels.items():
        used, values[:, position] = values[:, position].long().unique(return_inverse=True)
        levels[position] = [labels[code] for code in used.tolist()]
    return Table(values, replace(table.schema, levels=levels))


def _checked(table: Table) -> Table:
    inputs, schema = table
    if inputs.dim() > 2:
        raise ValueError(
            f"x must have shape (rows, columns); got {tuple(inputs.shape)}. Build a model for each."
        )
    inputs = inputs if inputs.dim() == 2 else inputs.reshape(-1, 1)
    require_finite(inputs, "x", columns=schema.names)
    return Table(inputs, schema)


def _positions(x: Any, columns: Any, argument: str) -> tuple[int, ...]:
    """A name comes before a position, where a data frame has numbers for names."""
    if columns is None:
        return ()
    if isinstance(x, Table):
        names, d = x.schema.names or [], len(x.schema.kinds)
    else:
        shape = x.shape if hasattr(x, "shape") else np.array(x[:1], dtype=object).shape
        names, d = list(getattr(x, "columns", [])), shape[1] if len(shape) > 1 else 1
    if len(getattr(columns, "shape", ())) > 1:
        raise TypeError(f"{argument} lists names or positions of columns of x. Join the values to x.")
    columns = columns.tolist() if hasattr(columns, "tolist") else columns
    positions = []
    for column in columns if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]:
        if column in names:
            positions.append(names.index(column))
        elif isinstance(column, Integral) and not isinstance(column, bool) and -d <= int(column) < d:
            positions.append(int(column) % d)
        else:
            known = names or f"numbered 0 to {d - 1}"
            raise ValueError(f"{argument} lists {column!r}, but the columns of x are {known}.")
    if len(set(positions)) < len(positions):
        raise ValueError(f"{argument} lists a column twice. It takes names or positions of columns of x.")
    return tuple(positions)


def _matched(table: Table, position: int, schema: Schema) -> Tensor:
    """One column of new inputs, as the numbers that the training rows would have for the same entries."""
    column, given = table.values[:, position], table.schema
    label = given.names[position] if given.names else position
    kind, expected = given.kinds[position], schema.kinds[position]
    if kind == expected != Kind.LEVELS:
        return column
    used, entries = column.unique(return_inverse=True)
    labels = (
        [given.levels[position][code] for code in used.long().tolist()]
        if kind == Kind.LEVELS
        else used.tolist()
    )
    known = schema.levels.get(position, [])
    # Whether numbers are held as categories may change from one frame to the next.
    are_numbers = {kind, expected} == {Kind.NUMBERS, Kind.LEVELS} and not any(
        isinstance(each, str | bytes) for each in (*labels, *known)
    )
    if kind != expected and not are_numbers:
        raise TypeError(
            f"Column {label!r} of x holds {kind}. Pass {expected}, which the model was built with."
        )
    if expected == Kind.NUMBERS:
        return column.new_tensor(labels)[entries]
    codes = {level: code for code, level in enumerate(known)}
    if position in schema.covariates and (unseen := [each for each in labels if each not in codes]):
        raise ValueError(
            f"Column {label!r} of x has the levels {unseen[:_LEVELS_SHOWN]}, which no training row has, so "
            f"their effect is unknown. Recode them as one of {known[:_LEVELS_SHOWN]}, or build the model "
            f"with groups=[{label!r}], under which a new level gets the prior."
        )
    return column.new_tensor([codes.setdefault(each, len(codes)) for each in labels])[entries]
