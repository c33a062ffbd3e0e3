"""Groups of ops that passes or reports treat alike, and that no field of a record tells apart."""


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The starts of the names of ops whose dtype is part of what they mean.
BOUND_TO_A_FORMAT = ("Placeholder", "Bitcast", "Decode", "Parse", "Serialize", "Ref", "PyFunc", "XlaCallModule")
CHECKING_DIVISORS = _named("Div RealDiv FloorDiv FloorMod")  # On integers, they raise an error where XLA does not.
CHECKING_INDICES = _named("Gather GatherV2 GatherNd ResourceGather")  # Likewise, for an index out of range.
FINISHING_A_STATISTIC = _named("Identity Add AddV2 Mul RealDiv Sqrt Rsqrt Reciprocal Pow")  # From a sum to a divisor.
FUSED_WITH_A_MATMUL = _named("Relu Relu6 Elu LeakyRelu Tanh Sigmoid")  # By oneDNN, if a bias comes between.
FUSING_A_BIAS = _named("MatMul Conv2D Conv3D DepthwiseConv2dNative")  # Runtimes fuse these with a BiasAdd after them.
IGNORING_LAYOUT = _named("Size Rank L2Loss HistogramSummary")
IN_AN_UPDATE = _named("Identity Neg Add AddV2 Sub Mul RealDiv Square Sqrt Rsqrt Reciprocal Pow")  # Of an optimizer.
INPUT_AND_OUTPUT = _named("SaveV2 RestoreV2 Assert Print IteratorGetNext")  # They compute nothing.
KEEPING_INTEGERS = _named("Add AddV2 Sub Mul Neg Maximum Minimum MatrixBandPart")
KEEPING_ORDER = _named("Identity Snapshot StopGradient Reshape Squeeze ExpandDims")  # Of the elements, in memory.
KEEPING_SHAPE = _named("Identity Snapshot StopGradient Cast Softmax BiasAdd")  # Of their first operand.
KEEPING_SPARSE_GRADIENTS = _named("Identity IdentityN Cast ConcatV2")  # They pass IndexedSlices back as they are.
OVER_AXES = _named("Sum Mean Prod Max Min All Any EuclideanNorm ArgMax ArgMin")  # They reduce the axes in operand 1.
WITH_A_LIST = _named("Pad PadV2 MirrorPad MirrorPadGrad Tile BroadcastTo")  # Operand 1 has an entry for each axis.
READING_A_SHAPE = _named("Shape ShapeN Size Rank")
REARRANGING = _named("Transpose Reshape Tile BroadcastTo ExpandDims Pack SpaceToBatchND")  # They can start a layout.
SLIDING_A_WINDOW = _named("Conv2D DepthwiseConv2dNative MaxPool AvgPool")  # Over an image's height and width.
# The ops of the shortest spellings, sorted. simplify leaves a layer that has just these.
SHORTEST_GELU = ["AddV2", "Erf", "Mul", "Mul", "Mul"]
SHORTEST_RMS_NORM = ["AddV2", "Mean", "Mul", "Rsqrt", "Square"]
# Pure ops that are cheap enough to run while converting.
PRECOMPUTABLE = KEEPING_ORDER | _named(
    """
    Cast Transpose ConcatV2 Pack Unpack Split SplitV Slice StridedSlice GatherV2 ReverseV2 Pad Tile BroadcastTo Fill
    Range ZerosLike OnesLike Add AddV2 AddN BiasAdd Sub Mul RealDiv Neg Abs Square Sqrt Rsqrt Reciprocal Pow Exp Log
    Softplus Sigmoid Tanh Relu Maximum Minimum FloorDiv FloorMod SquaredDifference Sum Mean Prod Max Min MatMul Einsum
    Equal Less Greater SelectV2
    """
)
