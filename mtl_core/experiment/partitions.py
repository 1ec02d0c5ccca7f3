"""The backbone of a plan, partitioned as each trial needs it."""

from mtl_core.errors import MtlError
from mtl_core.experiment.plan import Plan
from mtl_core.models.backbones import Backbone, load_backbone
from mtl_core.models.partition import BackbonePartition
from mtl_core.settings.loading import replace_settings
from mtl_core.settings.resolved import TrunkSpec


class PartitionCache:
    """Builds each partition once. It holds those of one image size at a time."""

    def __init__(self, plan: Plan, backbone: Backbone) -> None:
        if backbone.digest != plan.backbone_digest:
            raise MtlError(
                f"This machine's weights of {backbone.name} have the digest {backbone.digest}; "
                f"the study's have {plan.backbone_digest}."
            )
        self._settings, self._backbone = plan.settings, backbone
        self._image_size = plan.config.trunk.image_size
        self._partitions: dict[TrunkSpec, BackbonePartition] = {}

    def get(self, spec: TrunkSpec) -> BackbonePartition:
        if spec.image_size != self._image_size:  # A ViT's position embedding is resampled as it loads.
            settings = replace_settings(self._settings, image_size=spec.image_size)
            self._backbone = load_backbone(settings, settings.seed)
            self._image_size, self._partitions = spec.image_size, {}
        if spec not in self._partitions:
            self._partitions[spec] = BackbonePartition(self._backbone, spec)
        return self._partitions[spec]
