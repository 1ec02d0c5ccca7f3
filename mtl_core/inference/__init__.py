"""Image decoding, ONNX inference and postprocessing.

Each model ships a copy of this package as source. It therefore uses only relative imports, imports nothing
else from `mtl_core`, and must run on Python 3.12.
"""
