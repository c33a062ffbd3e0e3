"""What ops do, as data. An op that no table lists stays in float32."""

from __future__ import annotations


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BACKWARD_CONVOLUTIONS = names("""
    Conv2DBackpropInput Conv2DBackpropFilter Conv3DBackpropInputV2 Conv3DBackpropFilterV2
    DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter
""")
MATMULS = BACKWARD_CONVOLUTIONS | names(
    "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum Conv Conv2D Conv3D DepthwiseConv2dNative"
)
RECURRENT_LAYERS = names("CudnnRNN CudnnRNNV2 CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3")
RECURRENT_CELLS = names("""
    BlockLSTM BlockLSTMV2 BlockLSTMGrad BlockLSTMGradV2 LSTMBlockCell GRUBlockCell GRUBlockCellGrad
""")
# These do a matmul's or convolution's work, but no pass can make them half.
SEALED_MATMULS = (RECURRENT_LAYERS | RECURRENT_CELLS) | names("""
    FusedPadConv2D FusedResizeAndPadConv2D FusedConv2DBiasActivation _FusedConv2D _FusedConv3D _FusedMatMul
    _FusedDepthwiseConv2dNative Conv3DBackpropInput Conv3DBackpropFilter SparseMatMul
    XlaConv XlaConvV2 XlaDot XlaDotV2 XlaEinsum XlaCallModule
""")
# These put items in the order of their scores.
RANKINGS = names("""
    TopK TopKV2 ApproxTopK XlaSort XlaKeyValueSort XlaVariadicSort CombinedNonMaxSuppression NonMaxSuppression
    NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5 NonMaxSuppressionWithOverlaps
""")

# These write nothing: their output is their input's buffer.
V1_CONTROL_FLOW = names("Enter RefEnter Exit RefExit Switch RefSwitch Merge RefMerge NextIteration RefNextIteration")
VIEWS = V1_CONTROL_FLOW | names(
    "Identity IdentityN Reshape Squeeze ExpandDims StopGradient PreventGradient EnsureShape _Arg _Retval"
)
LOOKUPS = names("Gather GatherV2 GatherNd ResourceGather ResourceGatherNd")
CONTAINER_OPS = names("""
    TensorListReserve EmptyTensorList TensorListFromTensor TensorListGetItem TensorListSetItem TensorListStack
    TensorListPushBack TensorListPopBack TensorListGather TensorListScatter TensorListScatterV2 TensorListConcatV2
    TensorListScatterIntoExistingList TensorListSplit TensorListConcat TensorListLength TensorListElementShape
    TensorListResize OptionalFromValue OptionalGetValue OptionalNone OptionalHasValue
    TensorArrayV3 TensorArrayGradV3 TensorArrayReadV3 TensorArrayWriteV3 TensorArrayGatherV3 TensorArrayScatterV3
    TensorArrayConcatV3 TensorArraySplitV3 TensorArraySizeV3 TensorArrayCloseV3 TensorArrayGradWithShape
    StackV2 StackPushV2 StackPopV2 StackCloseV2 Stack StackPush StackPop StackClose
""")
# These copy elements without changing them.
MOVEMENT = (VIEWS | LOOKUPS | CONTAINER_OPS) | names("""
    Transpose Concat ConcatV2 Pack Unpack Split SplitV Slice StridedSlice StridedSliceGrad Tile BroadcastTo Fill
    Pad PadV2 MirrorPad Reverse ReverseV2 ReverseSequence Select SelectV2 Snapshot DepthToSpace SpaceToDepth
    BatchToSpace SpaceToBatch BatchToSpaceND SpaceToBatchND Roll MatrixBandPart ExtractImagePatches
    ResizeNearestNeighbor
""")
# These read no element.
SHAPE_READERS = names("Shape ShapeN Size Rank ZerosLike OnesLike TensorListLength TensorListElementShape")

FUSED_NORMS = names("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
FUSED_NORM_GRADIENTS = names("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
MAX_POOL_GRADIENTS = names("MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad MaxPoolGradGrad MaxPoolGradGradV2")
ADDITIONS = names("Add AddV2 AddN Sub BiasAdd BiasAddV1")
DIVISIONS = names("RealDiv Div DivNoNan Xdivy")
# Arithmetic that is sound in half on values of ordinary size.
ARITHMETIC = (ADDITIONS | DIVISIONS | FUSED_NORMS | FUSED_NORM_GRADIENTS | MAX_POOL_GRADIENTS) | names("""
    Mul MulNoNan Neg Abs Maximum Minimum ClipByValue Relu Relu6 LeakyRelu Elu Selu Sigmoid Tanh Softsign Erf Erfc
    MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SigmoidGrad
    TanhGrad SoftsignGrad AvgPoolGrad AvgPool3DGrad BiasAddGrad ResizeNearestNeighborGrad
""")

REDUCTIONS = names("""
    Sum Mean Prod Cumsum Cumprod L2Loss EuclideanNorm SegmentSum SegmentMean UnsortedSegmentSum
    SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN
""")
POWERS = names("Exp Expm1 Pow Square SquaredDifference Sinh Cosh")
RECIPROCALS = names("Rsqrt Reciprocal Inv")
LOGARITHMS = names("Log Log1p Xlogy Xlog1py")
SOFTMAXES = names("Softmax LogSoftmax SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits Softplus")
COMPARISONS = names("Less LessEqual Greater GreaterEqual Equal NotEqual Max Min ArgMax ArgMin TopKV2 Sign")
PERIODIC = names("Sin Cos Tan FloorMod Mod TruncateMod")
ROUNDING = names("Floor Ceil Round Rint FloorDiv")
# The output is of ordinary size whatever the input.
BOUNDED = PERIODIC | names("Softmax Sigmoid Tanh Softsign Erf Erfc Relu6 Sign Atan Atan2")

LONG_SUM = "a long accumulation needs float32"
FLOAT32_REASONS = {
    **dict.fromkeys(REDUCTIONS, LONG_SUM),
    **dict.fromkeys(POWERS, "a square or exponential can leave half's range"),
    **dict.fromkeys(RECIPROCALS | LOGARITHMS | {"Sqrt"}, "a root, reciprocal or logarithm needs float32's range"),
    **dict.fromkeys(SOFTMAXES, "a softmax or loss needs float32"),
    **dict.fromkeys(COMPARISONS | PERIODIC | ROUNDING, "a comparison, rounding or periodic function must be exact"),
}

PLACEHOLDERS = names("Placeholder PlaceholderV2 PlaceholderWithDefault")
VARIABLES = names("VarHandleOp Variable VariableV2")
ASSIGNMENTS = names("Assign AssignVariableOp")
RESOURCE_READS = names("ReadVariableOp ResourceGather ResourceGatherNd")


def is_random(op: str) -> bool:
    return any(
        word in op
        for word in (
            "Random",
            "TruncatedNormal",
            "StatefulStandardNormal",
            "StatefulUniform",
            "Multinomial",
            "CandidateSampler",
            "SampleDistorted",
        )
    )
