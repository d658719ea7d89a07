"""The OpenVINO back end: float32 and IR checkpoints on a CPU."""

import os

# Importing openvino reports usage unless this is set first.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
