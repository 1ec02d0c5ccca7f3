"""Fine-tune the default backbone with layer-wise rate decay and drop path, at the better of two rates.

    python tuned_fine_tune.py TABLE EPOCHS

Each rate trains on the training rows, and validation accuracy selects one. That rate then trains on the
training and validation rows, as mtl-core's refit does. The test predictions are written to predictions.csv.
"""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.optim import param_groups_layer_decay
from torch_loop import BACKBONE, DEVICE, parse_arguments

LEARNING_RATES = (1e-4, 4e-4)  # of the last block
HEAD_LEARNING_RATE, LAYER_DECAY, DROP_PATH_RATE = 1e-3, 0.75, 0.1
BATCH_SIZE, IMAGE_SIZE, MIN_CROP_FRACTION = 32, 224, 0.7  # The fraction is of each dimension.


def main():
    start_time = time.perf_counter()
    table, class_counts, epochs = parse_arguments()
    with ThreadPoolExecutor() as pool:
        images = torch.from_numpy(np.stack(list(pool.map(load_image, table.path)))).to(DEVICE)
    targets = torch.tensor(table.filter(like="task_").to_numpy(), device=DEVICE)
    train, val, test = (np.flatnonzero(table.split == split) for split in ("train", "val", "test"))

    def fit_and_predict(learning_rate, train_rows, held_out_rows):
        model = train_model(images[train_rows], targets[train_rows], class_counts, learning_rate, epochs)
        return predict_classes(model, images[held_out_rows], class_counts)

    val_accuracies = {
        rate: np.mean(compute_accuracies(fit_and_predict(rate, train, val), targets[val]))
        for rate in LEARNING_RATES
    }
    learning_rate = max(val_accuracies, key=val_accuracies.get)
    predictions = fit_and_predict(learning_rate, np.concatenate([train, val]), test)
    columns = {f"predicted_{index}": column for index, column in enumerate(predictions.T.tolist())}
    table.iloc[test].assign(**columns).to_csv("predictions.csv", index=False)
    result = {
        "val_accuracy": val_accuracies,
        "learning_rate": learning_rate,
        "seconds": time.perf_counter() - start_time,
        "accuracy": compute_accuracies(predictions, targets[test]),
    }
    print(json.dumps(result))


def load_image(path):
    """Return a (3, height, width) uint8 image. It is resized before any crop, as it is at test time."""
    image = Image.open(path).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)
    return np.asarray(image).transpose(2, 0, 1)


def train_model(images, targets, class_counts, learning_rate, epochs):
    torch.manual_seed(0)
    model = timm.create_model(
        BACKBONE,
        pretrained=True,
        img_size=IMAGE_SIZE,
        num_classes=sum(class_counts),
        drop_path_rate=DROP_PATH_RATE,
    ).to(DEVICE)
    groups = param_groups_layer_decay(model, 0.05, model.no_weight_decay(), layer_decay=LAYER_DECAY)
    # timm counts the head as the last layer.
    rates = [
        HEAD_LEARNING_RATE if group["lr_scale"] == 1 else learning_rate * group["lr_scale"] / LAYER_DECAY
        for group in groups
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    batch_count = math.ceil(len(images) / BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rates, epochs * batch_count, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(epochs):
        for rows in torch.randperm(len(images), device=DEVICE).tensor_split(batch_count):
            logits = compute_logits(model, crop_randomly(images[rows].float()), class_counts)
            loss = sum(
                F.cross_entropy(*pair, ignore_index=-1, label_smoothing=0.1, reduction="sum")
                for pair in zip(logits, targets[rows].T, strict=True)
            )
            optimizer.zero_grad()
            (loss / targets[rows].numel()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
    return model.eval()


def crop_randomly(images):
    """Return a random resized crop of each image. There is no flip, since it would change some labels."""
    scales = torch.empty(len(images), 2, device=DEVICE).uniform_(MIN_CROP_FRACTION, 1)
    offsets = (1 - scales) * torch.empty_like(scales).uniform_(-1, 1)
    matrices = torch.cat([scales.diag_embed(), offsets[..., None]], dim=2)
    grid = F.affine_grid(matrices, images.shape, align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def compute_logits(model, images, class_counts):
    """Return each task's logits for images with values from 0 to 255."""
    mean, std = (
        255 * torch.tensor(model.pretrained_cfg[key]).to(DEVICE, non_blocking=True)[:, None, None]
        for key in ("mean", "std")
    )
    with torch.autocast(DEVICE, torch.bfloat16):
        return model((images - mean) / std).float().split(class_counts, dim=1)


@torch.inference_mode()
def predict_classes(model, images, class_counts):
    """Return the (rows, tasks) predicted class indices."""
    batches = (compute_logits(model, batch, class_counts) for batch in images.split(BATCH_SIZE))
    return torch.cat([torch.stack([logits.argmax(1) for logits in batch], 1) for batch in batches])


def compute_accuracies(predictions, targets):
    return ((predictions == targets).sum(0) / (targets >= 0).sum(0)).tolist()


if __name__ == "__main__":
    main()
