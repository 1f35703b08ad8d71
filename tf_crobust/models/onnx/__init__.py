"""The back end for ONNX files."""
