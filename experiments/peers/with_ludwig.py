"""Fine-tune a ResNet-18 with Ludwig at 224 px. It needs a separate environment.

Ludwig fails on an animated GIF, so the images are first re-encoded as JPEGs, outside the timed epochs.
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from ludwig.api import LudwigModel
from ludwig.callbacks import Callback
from PIL import Image


class EpochTimer(Callback):
    """Times each epoch's training pass without its evaluation, as for the other peers."""

    def __init__(self):
        self.epoch_seconds = []

    def on_epoch_start(self, *_, **__):
        self.start_time = time.perf_counter()

    def on_eval_start(self, *_, **__):
        self.epoch_seconds.append(time.perf_counter() - self.start_time)


def main():
    table, epochs = pd.read_csv(sys.argv[1]), int(sys.argv[2])
    tasks = list(table.filter(like="task_"))
    for index, path in enumerate(table.path):
        table.loc[index, "path"] = str(Path(f"{index}.jpg").absolute())
        Image.open(path).convert("RGB").resize((224, 224)).save(table.path[index], quality=95)
    table[tasks] = table[tasks].astype(str)
    image_feature = {
        "name": "path",
        "type": "image",
        "preprocessing": {"height": 224, "width": 224, "num_channels": 3, "standardize_image": "imagenet1k"},
        "encoder": {"type": "timm", "model_name": "resnet18.tv_in1k", "trainable": True},
    }
    config = {
        "input_features": [image_feature],
        "output_features": [{"name": task, "type": "category"} for task in tasks],
        "trainer": {"epochs": epochs, "batch_size": 16, "learning_rate": 1e-4},
        "backend": {"type": "local"},
    }
    train, val, test = (
        table[table.split == split].drop(columns="split") for split in ("train", "val", "test")
    )
    timer = EpochTimer()
    model = LudwigModel(config, callbacks=[timer])
    model.train(training_set=train, validation_set=val)
    held_out = test if len(test) else val
    predictions, _ = model.predict(held_out)
    accuracies = [
        float((predictions[f"{task}_predictions"].to_numpy() == held_out[task].to_numpy()).mean())
        for task in tasks
    ]
    print(json.dumps({"epoch_seconds": min(timer.epoch_seconds), "accuracy": accuracies}))


if __name__ == "__main__":
    main()
