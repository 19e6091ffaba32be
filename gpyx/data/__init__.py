"""Turns tensors, arrays, lists and data frames into the tensors that the models hold."""

from gpyx.data.inputs import new_inputs, read_inputs, read_with_roles
from gpyx.data.reading import EPOCH, as_floats, as_vector, encode_labels, plain_labels, unmasked
from gpyx.data.schema import Kind, Schema, Table
from gpyx.data.training import TrainingData, training_data

__all__ = [
    "EPOCH",
    "Kind",
    "Schema",
    "Table",
    "TrainingData",
    "as_floats",
    "as_vector",
    "encode_labels",
    "new_inputs",
    "plain_labels",
    "read_inputs",
    "read_with_roles",
    "training_data",
    "unmasked",
]
