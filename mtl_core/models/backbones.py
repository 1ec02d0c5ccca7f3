"""Loading timm and torchvision backbones by name, without their classifiers."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from huggingface_hub import try_to_load_from_cache
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import get_pretrained_cfg, load_state_dict
from torch import nn

from mtl_core.errors import MtlError
from mtl_core.runtime.out_of_memory import is_out_of_memory
from mtl_core.runtime.progress import suppress_loggers
from mtl_core.settings.loading import suggest_closest_match
from mtl_core.settings.model import ModelSettings
from mtl_core.settings.types import parse_image_size

_POSITION_EMBEDDING_KEY = re.compile("pos_embed|rel_pos|relative_position|attention_biases")
_TORCHVISION_TO_TIMM_NAMES = {
    r"mobilenet_v2": "mobilenetv2_100",
    r"mobilenet_v3_(small|large)": r"mobilenetv3_\1_100",
    r"efficientnet_v2_([sml])": r"tf_efficientnetv2_\1",
    r"vit_b_(16|32)": r"vit_base_patch\1_224",
    r"vit_l_(16|32)": r"vit_large_patch\1_224",
    r"swin_t": "swin_tiny_patch4_window7_224",
    r"swin_s": "swin_small_patch4_window7_224",
    r"swin_b": "swin_base_patch4_window7_224",
}
_MAX_SUGGESTION_LENGTH = 200
_MAX_CAUSE_LENGTH = 300


class WeightsUnavailableError(MtlError):
    """A backbone's pretrained weights are neither cached nor downloadable."""


@dataclass(frozen=True)
class Backbone:
    """A frozen feature extractor, with its input normalization."""

    name: str  # includes the pretrained tag
    module: nn.Module  # (B, 3, image height, image width) -> (B, width)
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    digest: str  # of the weights; identical on every processor

    def has_digest(self, digest: str) -> bool:
        """Return whether a stored digest, of the current format or of format 1, identifies these weights."""
        return digest == self.digest or digest == _compute_digest(self.module, exact=True)


def load_backbone(settings: ModelSettings, seed: int) -> Backbone:
    """Load the configured backbone, frozen and in evaluation mode. `seed` determines any random weights."""
    name = _resolve_name(settings.backbone)
    create_model = _create_timm_model if timm.is_model(name) else _create_torchvision_model
    with torch.random.fork_rng(devices=[]), suppress_loggers("timm", "huggingface_hub"):
        torch.manual_seed(seed)
        try:
            module = create_model(name, settings)
        except Exception as error:  # The hub, the file formats and the models share no exception class.
            if is_out_of_memory(error):
                raise
            is_download = settings.pretrained and settings.backbone_file is None
            error_type = WeightsUnavailableError if is_download else MtlError
            raise error_type(_describe_load_error(name, settings, error)) from error
    module.eval().requires_grad_(False)
    try:
        width = module(torch.zeros(1, 3, *parse_image_size(settings.image_size))).shape[1]
    except (AssertionError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise MtlError(f"Backbone {name} doesn't support image_size {settings.image_size}: {error}") from None
    config = getattr(module, "pretrained_cfg", {})
    mean, std = config.get("mean", IMAGENET_DEFAULT_MEAN), config.get("std", IMAGENET_DEFAULT_STD)
    if timm.list_pretrained(tagged_name := f"{name.partition('.')[0]}.{config.get('tag')}"):
        name = tagged_name
    return Backbone(name, module, width, tuple(mean), tuple(std), _compute_digest(module))


def _resolve_name(name: str) -> str:
    """Validate a model name, and return timm's name for it where timm has the architecture."""
    name = name.removeprefix("timm/")
    for pattern, replacement in _TORCHVISION_TO_TIMM_NAMES.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(replacement)
    architecture, _, tag = name.partition(".")
    if timm.is_model(architecture):
        tagged_names = timm.list_pretrained(f"{architecture}.*")
        if tag and name not in tagged_names:
            raise MtlError(
                f"Backbone {architecture} has no pretrained tag {tag!r}. "
                f"{suggest_closest_match(name, tagged_names)}"
            )
    elif name not in (torchvision_names := torchvision.models.list_models(torchvision.models)):
        if Path(name).is_file():
            raise MtlError(
                f"backbone is the file {name}; expected a model name. "
                "Pass the file as --backbone-file, and its architecture as --backbone."
            )
        suggestion = suggest_closest_match(architecture, [*timm.list_models(), *torchvision_names])
        hint = suggestion if len(suggestion) < _MAX_SUGGESTION_LENGTH else "See timm.list_models()."
        raise MtlError(f"backbone {name!r} is not a timm or torchvision model. {hint}")
    return name


def _create_timm_model(name: str, settings: ModelSettings) -> nn.Module:
    config = get_pretrained_cfg(name)
    options: dict[str, Any] = {"num_classes": 0}
    if config and config.fixed_input_size:
        height, width = parse_image_size(settings.image_size)
        options["img_size"] = height if height == width else (height, width)
    if not settings.pretrained:
        return timm.create_model(name, **options)
    weights_path = settings.backbone_file
    if weights_path is None and config and config.hf_hub_id:
        # Cached weights are loaded without a request to the hub, which could block.
        cached_path = try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
        weights_path = Path(cached_path) if isinstance(cached_path, str) else None
    if weights_path is None:
        return timm.create_model(name, pretrained=True, **options)
    weights = load_state_dict(str(weights_path))
    if settings.backbone_file is None:
        return timm.create_model(
            name, pretrained=True, pretrained_cfg_overlay={"state_dict": weights}, **options
        )
    # timm loads strictly only if the classifier is kept, so the file's classifier is removed after loading.
    classifier = config.classifier if config else None
    head_weight = weights.get(f"{classifier[0] if isinstance(classifier, tuple) else classifier}.weight")
    options["num_classes"] = 0 if head_weight is None else len(head_weight)
    overlay = {"state_dict": weights, "num_classes": options["num_classes"]}
    module: Any = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    module.reset_classifier(0)
    return module  # type: ignore[no-any-return]


def _create_torchvision_model(name: str, settings: ModelSettings) -> nn.Module:
    should_download = settings.pretrained and settings.backbone_file is None
    module: nn.Module = torchvision.models.get_model(name, weights="DEFAULT" if should_download else None)
    if settings.pretrained and settings.backbone_file:
        module.load_state_dict(load_state_dict(str(settings.backbone_file)))
    if linear_paths := [path for path, layer in module.named_modules() if isinstance(layer, nn.Linear)]:
        module.set_submodule(linear_paths[-1], nn.Identity())
    return module


def _describe_load_error(name: str, settings: ModelSettings, error: Exception) -> str:
    cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH] or type(error).__name__
    if settings.backbone_file:
        if not settings.backbone_file.is_file():
            return f"backbone_file {settings.backbone_file} doesn't exist."
        return (
            f"backbone_file {settings.backbone_file} doesn't contain weights for {name}. "
            f"Pass its architecture as --backbone. ({cause})"
        )
    if not settings.pretrained:
        return f"Backbone {name} can't be built with image_size {settings.image_size}: {cause}"
    return (
        f"The pretrained weights of {name} can't be loaded: {cause}\n"
        "Check the network connection, or download them on another machine and pass --backbone-file."
    )


def _compute_digest(module: nn.Module, exact: bool = False) -> str:
    """Compute the SHA-256 of a module's state dict.

    Position embeddings are resampled on load, with processor-dependent rounding, so only their shape and
    approximate norm are hashed. With `exact`, as in format 1, their bytes are hashed too.
    """
    digest = hashlib.sha256()
    for key, tensor in sorted(module.state_dict().items()):
        digest.update(key.encode())
        if _POSITION_EMBEDDING_KEY.search(key) and not exact:
            digest.update(f"{tuple(tensor.shape)} {float(tensor.double().norm()):.4g}".encode())
        else:
            digest.update(tensor.contiguous().numpy().data if tensor.dim() else tensor.numpy().tobytes())
    return digest.hexdigest()
