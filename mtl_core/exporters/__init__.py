"""Conversion of a fitted model to its served graph, to a standalone ONNX file, and back to PyTorch."""
