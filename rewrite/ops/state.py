"""Ops that bring data in: constants, inputs, variables, tables and random numbers."""

from mprewrite.ops.schema import JOINTLY, MAY_BE_HALF, NONLINEAR, Math, Tag, describe
from mprewrite.reasons import Rule

RECORDS = [
    *describe("Const", Math.CONSTANT, MAY_BE_HALF, NONLINEAR),
    *describe("ReadVariableOp", Math.VARIABLE, MAY_BE_HALF, NONLINEAR, Tag.READ, Tag.IN_MEMORY),
    *describe("ResourceGather ResourceGatherNd", Math.LOOKUP, MAY_BE_HALF, JOINTLY, Tag.READ, Tag.IN_MEMORY),
    # These stay float32.
    *describe("Placeholder PlaceholderV2", Math.OTHER, Rule.UNKNOWN_OP, NONLINEAR, Tag.PLACEHOLDER),
    *describe("PlaceholderWithDefault", Math.OTHER, Rule.UNKNOWN_OP, NONLINEAR, Tag.PLACEHOLDER, Tag.CHECK),
    *describe(
        "ParseExample ParseExampleV2 ParseSingleExample", Math.OTHER, Rule.UNKNOWN_OP, NONLINEAR, Tag.EXAMPLE_PARSER
    ),
    *describe("VarHandleOp Variable VariableV2", Math.VARIABLE, Rule.UNKNOWN_OP, NONLINEAR, Tag.HANDLE, Tag.IN_MEMORY),
    *describe("RefIdentity", Math.COPY, Rule.UNKNOWN_OP, NONLINEAR, Tag.ALIAS, Tag.CHECK),
    *describe("Assign AssignVariableOp", Math.OTHER, Rule.UNKNOWN_OP, NONLINEAR, Tag.ASSIGNMENT),
    *describe(
        "VarIsInitializedOp IsVariableInitialized VariableShape DisableCopyOnRead DestroyResourceOp",
        Math.OTHER,
        Rule.UNKNOWN_OP,
        NONLINEAR,
        Tag.INSPECTION,
        Tag.IN_MEMORY,
    ),
    *describe("Save SaveSlices Restore RestoreSlice", Math.OTHER, Rule.UNKNOWN_OP, NONLINEAR, Tag.OLD_SAVER),
    *describe(
        """
        RandomUniform RandomStandardNormal TruncatedNormal StatelessRandomUniform StatelessRandomUniformV2
        StatelessRandomNormal StatelessRandomNormalV2
        """,
        Math.RANDOM,
        Rule.UNKNOWN_OP,
        NONLINEAR,
    ),
    *describe(
        """
        Timestamp TemporaryVariable Multinomial InitializeTable InitializeTableV2 MutexV2 MutexLock ConsumeMutexLock
        Empty NonDeterministicInts
        """,
        Math.OTHER,
        Rule.UNKNOWN_OP,
        NONLINEAR,
        Tag.IN_MEMORY,
    ),
]
