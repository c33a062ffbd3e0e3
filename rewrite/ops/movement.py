"""Ops that move elements without changing them, and ops that read only shapes."""

from mprewrite.ops.schema import JOINTLY, MAY_BE_HALF, NONLINEAR, Math, Tag, describe
from mprewrite.reasons import Rule

RECORDS = [
    *describe("Identity IdentityN StopGradient", Math.COPY, MAY_BE_HALF, JOINTLY, Tag.VIEW, Tag.ALIAS),
    *describe("Reshape Squeeze ExpandDims", Math.COPY, MAY_BE_HALF, JOINTLY, Tag.VIEW),
    *describe("PreventGradient EnsureShape", Math.COPY, MAY_BE_HALF, JOINTLY, Tag.VIEW, Tag.CHECK),
    *describe("Snapshot", Math.COPY, MAY_BE_HALF, JOINTLY, Tag.ALIAS, Tag.CHECK),
    *describe(
        """
        Transpose Tile BroadcastTo Fill Reverse ReverseV2 ReverseSequence DepthToSpace SpaceToDepth Roll
        ResizeNearestNeighbor
        """,
        Math.COPY,
        MAY_BE_HALF,
        JOINTLY,
    ),
    *describe("MirrorPad", Math.COPY, MAY_BE_HALF, JOINTLY, Tag.KEEPS_CHANNELS),
    *describe("Cast", Math.CAST, MAY_BE_HALF, JOINTLY, Tag.KEEPS_CHANNELS),
    *describe("Pad PadV2", Math.JOIN, MAY_BE_HALF, JOINTLY, Tag.KEEPS_CHANNELS),
    *describe(
        """
        Concat ConcatV2 Pack Select SelectV2 StridedSliceGrad BatchToSpace SpaceToBatch BatchToSpaceND
        SpaceToBatchND MatrixBandPart ExtractImagePatches
        """,
        Math.JOIN,
        MAY_BE_HALF,
        JOINTLY,
    ),
    *describe("Unpack Split SplitV Slice StridedSlice", Math.PART, MAY_BE_HALF, JOINTLY),
    *describe("Gather GatherV2 GatherNd", Math.LOOKUP, MAY_BE_HALF, JOINTLY),
    *describe("Shape ShapeN Size Rank OnesLike", Math.SHAPE, MAY_BE_HALF, NONLINEAR),
    *describe("ZerosLike", Math.SHAPE, MAY_BE_HALF, NONLINEAR, Tag.EMPTY),
    # These stay float32.
    *describe("CheckNumerics", Math.COPY, Rule.UNKNOWN_OP, JOINTLY, Tag.CHECK, Tag.IN_MEMORY),
    *describe("CheckNumericsV2 DeepCopy GuaranteeConst", Math.COPY, Rule.UNKNOWN_OP, NONLINEAR, Tag.IN_MEMORY),
    *describe("ConjugateTranspose Conj", Math.COPY, Rule.UNKNOWN_OP, JOINTLY),
    *describe(
        """
        ScatterNd TensorScatterUpdate TensorStridedSliceUpdate DynamicStitch ParallelDynamicStitch DynamicPartition
        Diag DiagPart MatrixDiag MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3
        """,
        Math.JOIN,
        Rule.UNKNOWN_OP,
        JOINTLY,
    ),
    *describe("Complex", Math.JOIN, Rule.UNKNOWN_OP, NONLINEAR),
    *describe("Real Imag", Math.PART, Rule.UNKNOWN_OP, NONLINEAR),
    *describe("OneHot", Math.INDICATOR, Rule.UNKNOWN_OP, NONLINEAR),
    *describe("Range LinSpace", Math.SEQUENCE, Rule.UNKNOWN_OP, NONLINEAR),
]
