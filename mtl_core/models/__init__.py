"""Backbones, trunks, tails and heads, and their export to ONNX."""
