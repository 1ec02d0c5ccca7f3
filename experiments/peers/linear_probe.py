"""Extract the backbone's features once, and fit scikit-learn's logistic regression for each task."""

import json

import timm
import torch
from fine_tune import EVAL_TRANSFORM
from sklearn.linear_model import LogisticRegression
from torch_loop import BACKBONE, DEVICE, build_loader, parse_arguments, select_evaluation_split


def main():
    table, _, _ = parse_arguments()
    model = timm.create_model(BACKBONE, pretrained=True, img_size=224, num_classes=0).to(DEVICE).eval()
    train_features, train_targets = extract_features(model, table, "train")
    test_features, test_targets = extract_features(model, table, select_evaluation_split(table))
    accuracies = []
    for y_train, y_test in zip(train_targets.T, test_targets.T, strict=True):
        classifier = LogisticRegression(max_iter=1000).fit(
            train_features[y_train >= 0], y_train[y_train >= 0]
        )
        accuracies.append(classifier.score(test_features[y_test >= 0], y_test[y_test >= 0]))
    print(json.dumps({"accuracy": accuracies}))


@torch.inference_mode()
def extract_features(model, table, split):
    """Return a split's (rows, width) features and (rows, tasks) targets."""
    features, targets = [], []
    for images, batch_targets in build_loader(table, split, EVAL_TRANSFORM, 16):
        features.append(model(images.to(DEVICE)).cpu())
        targets.append(batch_targets)
    return torch.cat(features).numpy(), torch.cat(targets).numpy()


if __name__ == "__main__":
    main()
