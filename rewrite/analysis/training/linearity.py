"""In which operands each op is linear. An op that is missing here merely ends a scaled region early."""

from __future__ import annotations

from typing import NamedTuple

from mprewrite import ops
from mprewrite.analysis.flow import carries_numbers
from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import Node

COLLECTIVES = ops.names("""
    CollectiveReduce CollectiveReduceV2 CollectiveReduceV3 CollectiveReduceScatterV2 CollectiveGather
    CollectiveGatherV2 NcclAllReduce NcclReduce CrossReplicaSum
""")
# Linear in all their float operands together, so those must all be scaled, or zero.
_JOINTLY_LINEAR = (ops.MOVEMENT | ops.ADDITIONS | COLLECTIVES) | ops.names("""
    Neg Cast CheckNumerics Sum Mean Cumsum SegmentSum SegmentMean UnsortedSegmentSum SparseSegmentSum
    SparseSegmentMean SparseSegmentSqrtN SparseSegmentSumGrad SparseSegmentMeanGrad SparseSegmentSqrtNGrad
    AccumulateNV2 BiasAddGrad AvgPool AvgPool3D AvgPoolGrad AvgPool3DGrad MirrorPadGrad ScatterNd TensorScatterAdd
    TensorScatterUpdate TensorStridedSliceUpdate DynamicStitch ParallelDynamicStitch DynamicPartition Diag DiagPart
    MatrixDiag MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3 ResizeNearestNeighborGrad ResizeBilinear
    ConjugateTranspose Conj
""")
# Linear in any one of these operands while the others are held fixed.
_FACTORS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(ops.MATMULS - ops.BACKWARD_CONVOLUTIONS | {"Mul", "MulNoNan", "SparseMatMul"}, (0, 1)),
    **{op: (0, 2) if "Filter" in op else (1, 2) for op in ops.BACKWARD_CONVOLUTIONS},
    **dict.fromkeys(ops.DIVISIONS | ops.FUSED_NORM_GRADIENTS, (0,)),
    **dict.fromkeys(ops.names("ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad"), (0,)),
    **dict.fromkeys(ops.names("LRNGrad ResizeBilinearGrad ResizeBicubicGrad CropAndResizeGradImage"), (0,)),
    **dict.fromkeys(ops.names("SigmoidGrad TanhGrad SqrtGrad RsqrtGrad ReciprocalGrad InvGrad"), (1,)),
    **dict.fromkeys(ops.MAX_POOL_GRADIENTS, (2,)),
    "MaxPoolGradWithArgmax": (1,),
    "SparseTensorDenseMatMul": (1, 3),
}


class Linearity(NamedTuple):
    positions: tuple[int, ...]
    is_product: bool


def linearity(node: Node) -> Linearity | None:
    if node.op in _FACTORS:
        return Linearity(tuple(i for i in _FACTORS[node.op] if i < len(node.inputs)), True)
    if node.op not in _JOINTLY_LINEAR or not node.outputs:
        return None
    if node.op == "Cast" and node.output.dtype not in FLOATS:
        return None
    if node.op in COLLECTIVES and {node.attr("merge_op").s, node.attr("reduction").s} - {b"", b"Add", b"sum"}:
        return None
    return Linearity(tuple(use.position for use in node.reads() if carries_numbers(use)), False)
