"""Offline augmentation for `mtl augment`: the transforms, the image encoding and the output table."""
