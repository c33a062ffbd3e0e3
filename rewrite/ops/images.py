"""Ops that decode, resample or crop images, and ops that choose among boxes."""

from mprewrite.ops.schema import JOINTLY, MAY_BE_HALF, NONLINEAR, Math, Tag, describe
from mprewrite.reasons import Rule

RECORDS = [
    *describe("ResizeNearestNeighborGrad", Math.OTHER, MAY_BE_HALF, JOINTLY),
    # These stay float32.
    *describe("ResizeBilinear MirrorPadGrad", Math.OTHER, Rule.UNKNOWN_OP, JOINTLY),
    *describe("ResizeBilinearGrad ResizeBicubicGrad CropAndResizeGradImage", Math.OTHER, Rule.UNKNOWN_OP, (0,)),
    *describe(
        """
        CropAndResize ImageProjectiveTransformV2 ImageProjectiveTransformV3 DrawBoundingBoxes DrawBoundingBoxesV2
        """,
        Math.OTHER,
        Rule.UNKNOWN_OP,
        NONLINEAR,
        coordinates=(1,),
    ),
    *describe(
        "ExtractGlimpse ExtractGlimpseV2 ScaleAndTranslate", Math.OTHER, Rule.UNKNOWN_OP, NONLINEAR, coordinates=(2,)
    ),
    *describe(
        """
        NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5
        NonMaxSuppressionWithOverlaps CombinedNonMaxSuppression
        """,
        Math.OTHER,
        Rule.UNKNOWN_OP,
        NONLINEAR,
        Tag.RANKING,
        coordinates=(0,),
        scores=(1,),
    ),
    *describe("GenerateBoundingBoxProposals", Math.OTHER, Rule.UNKNOWN_OP, NONLINEAR, coordinates=(1, 3), scores=(0,)),
    *describe(
        "DecodeImage DecodeJpeg DecodePng DecodeAndCropJpeg", Math.OTHER, Rule.UNKNOWN_OP, NONLINEAR, Tag.IMAGE_DECODER
    ),
]
