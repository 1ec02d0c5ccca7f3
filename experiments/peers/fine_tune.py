"""Fine-tune an entire backbone with plain PyTorch and timm, and keep the best epoch on validation.

    python fine_tune.py TABLE EPOCHS [BACKBONE LEARNING_RATE PRECISION]

The default is mtl-core's default backbone, in eager mode and fp32.
"""

import copy
import json
import sys

import timm
import torch
from torch_loop import (
    BACKBONE,
    DEVICE,
    build_loader,
    compute_accuracies,
    parse_arguments,
    select_evaluation_split,
    train_epoch,
)
from torchvision.transforms import v2

NORMALIZATION = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
]
# There is no flip, since it would change some labels.
TRAIN_TRANSFORM = v2.Compose([v2.RandomResizedCrop(224, (0.5, 1)), *NORMALIZATION])
EVAL_TRANSFORM = v2.Compose([v2.Resize((224, 224)), *NORMALIZATION])


def main():
    table, class_counts, epochs = parse_arguments()
    backbone, learning_rate, precision = sys.argv[3:] or (BACKBONE, "2e-5", "fp32")
    torch.manual_seed(0)
    # On a CPU, small batches are faster: their activations don't go through the page allocator.
    train_loader = build_loader(table, "train", TRAIN_TRANSFORM, 64 if DEVICE == "cuda" else 16)
    val_loader = build_loader(table, "val", EVAL_TRANSFORM, 16)

    size_options = {"img_size": 224} if backbone.startswith("vit") else {}
    model = timm.create_model(backbone, pretrained=True, num_classes=sum(class_counts), **size_options).to(
        DEVICE
    )
    autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False)
    model.forward = autocast(model.forward)
    optimizer = build_optimizer(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [float(learning_rate), 1e-3], epochs * len(train_loader), pct_start=0.15
    )

    loss_weights = [1 / len(class_counts)] * len(class_counts)
    epoch_seconds = []
    best_score, best_state = -1, None
    for _ in range(epochs):
        model.train()
        epoch_seconds.append(
            train_epoch(
                model, train_loader, class_counts, loss_weights, optimizer, scheduler, label_smoothing=0.1
            )
        )
        if (score := sum(compute_accuracies(model, val_loader, class_counts))) >= best_score:
            best_score, best_state = score, copy.deepcopy(model.state_dict())

    model.load_state_dict(best_state)
    test_loader = build_loader(table, select_evaluation_split(table), EVAL_TRANSFORM, 16)
    accuracies = compute_accuracies(model, test_loader, class_counts)
    print(json.dumps({"epoch_seconds": min(epoch_seconds), "accuracy": accuracies}))


def build_optimizer(model):
    """Return AdamW with two parameter groups: the backbone, and then the classifier."""
    head_parameters = list(model.get_classifier().parameters())
    backbone_parameters = [
        parameter
        for parameter in model.parameters()
        if all(parameter is not other for other in head_parameters)
    ]
    return torch.optim.AdamW(
        [{"params": backbone_parameters}, {"params": head_parameters}], weight_decay=0.05
    )


if __name__ == "__main__":
    main()
