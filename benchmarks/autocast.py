# /// script
# requires-python = ">=3.11"
# dependencies = ["nvidia-modelopt[onnx]"]
# ///
"""NVIDIA's AutoCast, in its own environment because it needs PyTorch. Usage: uv run autocast.py MODEL SAMPLES OUT"""

import sys
from pathlib import Path

import onnx
from modelopt.onnx.autocast import convert_to_mixed_precision

if __name__ == "__main__":
    model, samples, out = sys.argv[1:]
    converted = convert_to_mixed_precision(model, keep_io_types=True, calibration_data=samples)
    Path(out).mkdir()
    onnx.save(converted, Path(out, "model.onnx"))
