import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime before chainlift can see to this
