"""The ops that XLA computes as TensorFlow does, on a CPU and a GPU, and whose gradients it can compile too.

An op that is not listed stays uncompiled. Some are left out although XLA has kernels for them: random ops (it draws
other numbers), asserts and numeric checks (it drops them), ops whose result's shape depends on values, and resizing.
"""

from __future__ import annotations

from mprewrite.ir.dtypes import BOOL, BYTES, FLOATS, INT32, INT64
from mprewrite.ir.graph import Node, Use
from mprewrite.ops.families import CHECKING_DIVISORS, CHECKING_INDICES

_INDICES = frozenset({INT32, INT64})
_NUMBERS = FLOATS | _INDICES | {BOOL}

# Each op is followed by the operands that XLA must know when it compiles.
_ON_FLOATS = """
    MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum Conv2D Conv3D DepthwiseConv2dNative
    Conv2DBackpropInput:input_sizes Conv3DBackpropInputV2:input_sizes DepthwiseConv2dNativeBackpropInput:input_sizes
    Conv2DBackpropFilter:filter_sizes Conv3DBackpropFilterV2:filter_sizes
    DepthwiseConv2dNativeBackpropFilter:filter_sizes BiasAdd BiasAddV1 BiasAddGrad
    FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3
    AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2:ksize,strides MaxPoolGrad MaxPool3DGrad MaxPoolGradV2:ksize,strides
    AvgPoolGrad:orig_input_shape AvgPool3DGrad:orig_input_shape LRN LRNGrad
    Softmax LogSoftmax SoftmaxCrossEntropyWithLogits L2Loss EuclideanNorm:reduction_indices
    Elu Selu LeakyRelu Softplus Softsign Sigmoid Tanh Erf Erfc Exp Expm1 Log Log1p Sqrt Rsqrt Reciprocal Pow
    EluGrad SeluGrad LeakyReluGrad SoftplusGrad SoftsignGrad SigmoidGrad TanhGrad SqrtGrad RsqrtGrad ReciprocalGrad
    ReluGrad Relu6Grad Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Asinh Acosh Atanh Floor Ceil Round Rint
    DivNoNan MulNoNan Xdivy Xlogy Xlog1py IsFinite IsInf IsNan
"""
_ON_NUMBERS = """
    Add AddV2 AddN Sub Mul Div RealDiv FloorDiv FloorMod Neg Abs Sign Square SquaredDifference Maximum Minimum
    ClipByValue Relu Relu6 Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot
    Sum:reduction_indices Mean:reduction_indices Prod:reduction_indices Max:reduction_indices Min:reduction_indices
    All:reduction_indices Any:reduction_indices ArgMax:dimension ArgMin:dimension Cumsum:axis Cumprod:axis
    SparseSoftmaxCrossEntropyWithLogits OneHot:depth Range:start,limit,delta MatrixBandPart InvertPermutation
    BroadcastArgs:s0,s1 BroadcastGradientArgs:s0,s1 ConcatOffset:concat_dim,shape DynamicStitch:indices
"""
_ON_BYTES_TOO = """
    Cast Identity IdentityN Snapshot StopGradient PreventGradient EnsureShape Shape ShapeN Size Rank ZerosLike OnesLike
    Reshape:shape Squeeze ExpandDims:dim Transpose:perm Pack Unpack Concat:concat_dim ConcatV2:axis Split:split_dim
    SplitV:size_splits,split_dim Slice:begin,size StridedSlice:begin,end,strides
    StridedSliceGrad:shape,begin,end,strides Fill:dims Tile:multiples BroadcastTo:shape Pad:paddings PadV2:paddings
    MirrorPad:paddings MirrorPadGrad:paddings ReverseV2:axis Roll:axis Select SelectV2 Gather GatherV2:axis GatherNd
    SpaceToBatchND:block_shape,paddings BatchToSpaceND:block_shape,crops SpaceToDepth DepthToSpace
"""
# For each op: the dtypes that it may compute on, and the names of its constant operands.
KERNELS: dict[str, tuple[frozenset[int], list[str]]] = {
    op: (dtypes, constants.split(","))
    for listed, dtypes in ((_ON_FLOATS, FLOATS), (_ON_NUMBERS, _NUMBERS), (_ON_BYTES_TOO, _NUMBERS | BYTES))
    for op, _, constants in (entry.partition(":") for entry in listed.split())
}


def has_kernel(node: Node) -> bool:
    """Return whether XLA can take the op with these dtypes and attributes."""
    if node.op not in KERNELS or ("Pool" in node.op and node.attr("padding").s == b"EXPLICIT"):
        return False
    constants = constant_operands(node)
    operands = [use.value for use in node.reads() if use not in constants]
    return all(value.dtype in KERNELS[node.op][0] for value in operands) and all(
        value.dtype in _NUMBERS | BYTES for value in node.outputs
    )


def constant_operands(node: Node) -> list[Use]:
    """Return the operands for whose every value XLA compiles anew."""
    names = KERNELS[node.op][1] if node.op in KERNELS else ()
    return [use for use in node.reads() if use.port.argument in names]


def unchecked_operands(node: Node) -> list[Use]:
    """Return the operands for which TensorFlow may raise where XLA makes up a result: indices and integer divisors."""
    is_checked = node.op in CHECKING_INDICES or (node.op in CHECKING_DIVISORS and node.output.dtype not in FLOATS)
    return [Use(node, 1)] if is_checked else []
