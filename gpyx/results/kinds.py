"""Former homes of the predictions."""

from gpyx.results.prediction import MultiOutputPrediction
from gpyx.results.response import ClassPrediction
from gpyx.results.student import StudentPrediction

__all__ = ["ClassPrediction", "MultiOutputPrediction", "StudentPrediction"]
