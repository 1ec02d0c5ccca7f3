"""A conventional PyTorch data loader and training loop, for a table of paths, splits and class indices."""

import sys
import time

import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKBONE = "vit_small_patch14_dinov2.lvd142m"


class ImageDataset(torch.utils.data.Dataset):
    def __init__(self, rows, transform):
        self.paths = rows.path.tolist()
        self.transform = transform
        self.targets = torch.tensor(rows.filter(like="task_").to_numpy())  # -1 for a missing label

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), self.targets[index]


def parse_arguments():
    """Return the table, each task's number of classes, and the number of epochs."""
    table = pd.read_csv(sys.argv[1])
    return table, (table.filter(like="task_").max() + 1).tolist(), int(sys.argv[2])


def build_loader(table, split, transform, batch_size):
    dataset = ImageDataset(table[table.split == split], transform)
    worker_count = 8 if DEVICE == "cuda" else 0  # On a CPU, training occupies the cores.
    return torch.utils.data.DataLoader(
        dataset, batch_size, shuffle=split == "train", num_workers=worker_count
    )


def select_evaluation_split(table):
    return "test" if (table.split == "test").any() else "val"


def train_epoch(model, loader, class_counts, loss_weights, optimizer, scheduler, label_smoothing):
    """Train for one epoch, and return its duration in seconds."""
    start_time = time.perf_counter()
    for images, targets in loader:
        logits_by_task = model(images.to(DEVICE)).float().split(class_counts, dim=1)
        targets_by_task = targets.to(DEVICE).T
        loss = sum(
            weight * F.cross_entropy(logits, task_targets, ignore_index=-1, label_smoothing=label_smoothing)
            for weight, logits, task_targets in zip(
                loss_weights, logits_by_task, targets_by_task, strict=True
            )
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    loss.item()  # This synchronizes with the device.
    return time.perf_counter() - start_time


@torch.inference_mode()
def compute_accuracies(model, loader, class_counts):
    """Return each task's accuracy on its labelled rows. `loader` must not shuffle."""
    model.eval()
    batch_predictions = []
    for images, _ in loader:
        logits_by_task = model(images.to(DEVICE)).split(class_counts, dim=1)
        batch_predictions.append(torch.stack([logits.argmax(1) for logits in logits_by_task], 1).cpu())
    targets = loader.dataset.targets
    return ((torch.cat(batch_predictions) == targets).sum(0) / (targets >= 0).sum(0)).tolist()
