"""Rewriting a bundle's single-image graph for a GPU or for `mtl export`.

This package needs `onnx`, which a model's requirements omit, so inference on a CPU never imports it.
"""
