"""A trained model in PyTorch, from pixels to logits: the trunk, and each ensemble member's network."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from mtl_core.errors import MtlError
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.images import ImageError
from mtl_core.inference.inputs import read_input_pixels, split_images
from mtl_core.inference.intensity import IntensityMapping
from mtl_core.models.network import Network
from mtl_core.models.partition import BackbonePartition


class WholeNetwork(nn.Module):
    """A model as a `torch.nn.Module`, initially on the CPU, in evaluation mode, with its trunk frozen."""

    shares: Tensor  # the ensemble weights, (members, logits); the name is a state dict key

    def __init__(
        self,
        partitions: Sequence[BackbonePartition],
        members: Sequence[Network],
        ensemble_weights: Tensor,
        decoder: Decoder,
        intensity: IntensityMapping,
    ) -> None:
        super().__init__()
        self.trunk = partitions[0].trunk
        self.members = nn.ModuleList(members)
        self.register_buffer("shares", ensemble_weights)
        self._member_input_names = [partition.feature_names for partition in partitions]
        self._image_size = partitions[0].spec.image_size
        self._decoder = decoder
        self._intensity = intensity
        self.eval()

    @property
    def image_size(self) -> tuple[int, int]:
        """The input height and width."""
        return self._image_size

    @property
    def labels(self) -> dict[str, tuple[str, ...]]:
        """Each task's labels or tags, in the order of its logits. A number has none, and one output."""
        return {task.name: task.labels for task in self._decoder.tasks}

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """Compute each task's (B, labels) logits from (B, 3, height, width) RGB: uint8, or floats 0 to 1."""
        height, width = self._image_size
        if pixels.shape[1:] != (3, height, width):
            raise MtlError(
                f"pixels has shape {tuple(pixels.shape)}; expected (images, 3, {height}, {width}), "
                "as network.pixels(images) returns."
            )
        images = (pixels * 255 if pixels.is_floating_point() else pixels).permute(0, 2, 3, 1)
        features = dict(zip(self.trunk.output_names, self.trunk(images), strict=True))
        member_logits = [
            member(*(features[name] for name in input_names))
            for member, input_names in zip(self.members, self._member_input_names, strict=True)
        ]
        logits = (torch.stack(member_logits, dim=1) * self.shares).sum(dim=1)
        return dict(zip(self.labels, logits.split(self._decoder.output_widths, dim=1), strict=True))

    def pixels(self, images: object) -> Tensor:
        """Decode and resize paths, bytes, PIL images or arrays as in serving, into a batch of floats."""
        try:
            sources = [Path(image) if isinstance(image, str) else image for image in split_images(images)]
            arrays = [
                read_input_pixels(source, self._image_size, intensity=self._intensity) for source in sources
            ]
        except ImageError as error:
            raise MtlError(f"An image can't be read: {error}.") from None
        batch = np.array(arrays, np.uint8).reshape(-1, *self._image_size, 3)
        return torch.from_numpy(batch).permute(0, 3, 1, 2).contiguous().to(self.shares.device) / 255

    def answers(self, logits: Mapping[str, Tensor]) -> pd.DataFrame:
        """Decode logits as in serving: predictions that respect the hierarchy, and calibrated confidences."""
        concatenated = torch.cat([logits[task_name] for task_name in self.labels], dim=1)
        return self._decoder.decode(concatenated.detach().float().cpu().numpy())
