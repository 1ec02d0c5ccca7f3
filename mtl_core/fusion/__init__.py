"""Fitting the late fusion of an item's images and its table inputs, which `inference.fusion` evaluates."""
