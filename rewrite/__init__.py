"""Turn a saved TensorFlow model into a mixed-precision one.

The names in `__all__` are the public API. Every submodule is private and may change.
"""

from mprewrite.api import bench, compare, function, inspect, rewrite, rewrite_graph
from mprewrite.errors import ModelError, MprewriteError, UsageError
from mprewrite.gates import GateError
from mprewrite.loss_scale import LossScale
from mprewrite.options import Options
from mprewrite.report import Report
from mprewrite.results import Comparison, Description, Timing

__all__ = [
    "Comparison",
    "Description",
    "GateError",
    "LossScale",
    "ModelError",
    "MprewriteError",
    "Options",
    "Report",
    "Timing",
    "UsageError",
    "bench",
    "compare",
    "function",
    "inspect",
    "rewrite",
    "rewrite_graph",
]
