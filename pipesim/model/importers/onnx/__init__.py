"""ONNX files as a model source, for inference."""
