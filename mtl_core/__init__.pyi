"""Multi-task image classification on MLflow and Optuna."""

# Written by `make docs`, from the declarations. Edit those, not this file.
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from mtl_core.api import Data, File
from mtl_core.commands.augment import AugmentResult
from mtl_core.commands.check import CheckResult
from mtl_core.commands.clean import CleanResult
from mtl_core.commands.compare import CompareResult
from mtl_core.commands.evaluate import EvaluateResult
from mtl_core.commands.explain import ExplainResult
from mtl_core.commands.export import ExportResult
from mtl_core.commands.promote import PromoteResult
from mtl_core.commands.select import SelectResult
from mtl_core.errors import MtlError
from mtl_core.models.whole_network import WholeNetwork
from mtl_core.publishing.results import TrainResult, TuneResult

__version__: str
__all__ = [
    "MtlError",
    "augment",
    "check",
    "clean",
    "compare",
    "draw_demo",
    "evaluate",
    "explain",
    "export",
    "load_network",
    "predict",
    "promote",
    "register",
    "select",
    "train",
    "tune",
]

def tune(
    data: Data = None,
    *,
    config: File = None,
    resume: str | None = None,
    root: str | Path | None = None,
    tasks: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    skip_unreadable: bool | None = False,
    label_names: str | Mapping[str, Any] | None = None,
    label_case: Literal["auto", "keep", "merge"] | None = "auto",
    val: Data = None,
    test: Data = None,
    item: str | None = None,
    inputs: str | Sequence[str] | None = None,
    hierarchy: str | Sequence[str] | None = ("auto",),
    seed: int | None = 0,
    split_seed: int | None = None,
    name: str | None = None,
    promote: bool | None = False,
    experiment: str | None = None,
    run_name: str | None = None,
    tag: str | Mapping[str, Any] | None = None,
    gallery: bool | None = None,
    slice_by: str | None = None,
    backbone: str | None = "vit_small_patch14_dinov2.lvd142m",
    backbone_file: str | Path | None = None,
    pretrained: bool | None = True,
    depth: Literal["token", "neck", "partial", "full"] | None = None,
    blocks: int | None = None,
    tail_start: int | None = None,
    rank: int | None = None,
    patch_precision: Literal["int8", "fp16"] | None = None,
    trunk_precision: Literal["int8", "fp32"] | None = None,
    image_size: int | str | None = 224,
    normalise: bool | None = True,
    neck: Literal["nonlinear", "linear"] | None = "nonlinear",
    neck_width: int | None = 512,
    loss: Any | None = None,
    metrics: Any | None = None,
    transform: Any | None = None,
    views: int | None = None,
    callbacks: Any | None = None,
    weights: str | Mapping[str, float] | None = None,
    importance: str | Mapping[str, float] | None = None,
    weighting: Literal[
        "fixed",
        "uncertainty",
        "upgrad",
        "pcgrad",
        "cagrad",
        "mgda",
        "dualproj",
        "aligned_mtl",
        "imtl_g",
        "config",
        "graddrop",
        "fairgrad",
        "gradvac",
        "nash_mtl",
    ]
    | None = "fixed",
    lr: float | None = None,
    head_lr_factor: float | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    optimizer: Literal["adamw", "sgd"] | None = "adamw",
    momentum: float | None = 0.9,
    weight_decay: float | None = None,
    schedule: Literal["one_cycle", "step", "constant"] | None = "one_cycle",
    step_epochs: int | None = 7,
    label_smoothing: float | None = None,
    balance: bool | None = None,
    augmentation: Literal["none", "flip", "crop", "crop_flip"] | None = None,
    score: str | None = None,
    precision: Literal["auto", "fp32"] | None = "auto",
    device: str | None = "auto",
    register: bool | None = True,
    refit: bool | None = None,
    folds: int | None = None,
    start_from: str | None = None,
    preset: Literal["default", "best"] | None = None,
    trials: int | None = 30,
    search: str | Mapping[str, Any] | None = None,
    sampler: Any | None = "tpe",
    repeats: int | None = 1,
    objectives: Literal["mean", "tasks"] | None = "mean",
    blend: bool | None = True,
    prune: bool | None = True,
    pruner: Any | None = None,
    timeout: float | None = None,
    sample: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> TuneResult:
    """Search loss weights, rate and tail start, and register a blend. Without data, use the demo set.

    `config` is a YAML file of settings, which keywords override. `resume` is the run ID of a study to go on
    with or to extend.

    Args:
        data: A table, directory or archive: its path, or its s3:// or like URL. Several are combined:
            repeat the option, or write a.csv,b.csv.
        root: The folder that paths start from, if not the table's.
        tasks: The columns to learn, with their kinds where those are unclear, as
            dx,age:number,tags:set. Yes-or-no columns make one task as found=a+b+c:set.
        group: Columns, directory levels or a part of the file name whose rows share a split, as
            patient,level2,name:REGEX. Or none. By default, the subjects are detected.
        exclude: Subdirectories of the data, or files near it, to skip, as runs,old.csv. Or none.
        path_column: The column that names the images, if several do. Or several, as front,back.
        split_column: The column of your own splits; fold:val=0,test=1 says which is which. Or none, to
            draw new splits.
        encoding: The text encoding of the tables and of the names in archives, if not UTF-8.
        skip_unreadable: Go on without the images that can't be read.
        label_names: Names for numbered labels: {species: [rabbits, rats]}.
        label_case: Whether AA and Aa are kept apart, if both are common.
        val: Validation data. By default, held out from the data.
        test: Test data. Held out from the data if it has no splits.
        item: The column whose rows show one item, such as a house. They share a split, and a task that
            is constant within items is predicted from all of their images.
        inputs: Columns to predict from as well as the images, as area,bedrooms,zipcode:category.
        hierarchy: Tasks that determine others, as species:class,... Or auto, or none.
        seed: The seed of training and of the search.
        split_seed: Draws other splits. By default that of the name's last version, or 0.
        name: The registered model. By default the data's folder name.
        promote: Move @champion if the new version passes a non-inferiority test.
        experiment: The MLflow experiment. By default the active run's, or else the model's name.
        run_name: The run's name. By default the command and the model.
        tag: Tags for the run, as key=value. Repeat the option, or write a=1,b=2.
        gallery: Store photos, thumbnails and file names with the run. By default on a local store only.
        slice_by: A column or a directory level. Each of its values also gets scores of its own.
        backbone: A timm or torchvision model name.
        backbone_file: The backbone's weights, in place of a download.
        pretrained: Start from the backbone's weights, not from random ones.
        depth: What trains. By default token for plain ViTs, else neck.
        blocks: Blocks or stages that train. By default 2 for token, a third for partial.
        tail_start: The block, from 0, at which a token tail begins. By default a study searches it.
        rank: A token tail's update rank; 0 trains whole matrices. By default 32 for trials, else 0.
        patch_precision: How a token tail's patches are cached and served. By default int8.
        trunk_precision: The trunk's arithmetic. By default int8 for the default model on a CPU, else
            fp32.
        image_size: What images are resized to: a side, or height x width.
        normalise: Apply the backbone's own mean and deviation to the pixels.
        neck: The shared layer of depth neck.
        neck_width: The width of that layer.
        loss: A loss for all tasks, or by task: focal, or dx=focal,age=my_module:MyLoss.
        metrics: Further metrics, for all tasks or by task: sklearn.metrics:cohen_kappa_score.
        transform: An augmentation of PIL images, as my_module:transform. It replaces augmentation.
        views: Cached views of each training image from the transform. By default 3.
        callbacks: Code to call before and after training and after each epoch, as my_module:MyCallback.
        weights: The tasks' loss weights, as a=0.1,b=0.9. By default equal.
        importance: How much tasks count in ranking, blending and promotion, as a=3. By default 1 each.
        weighting: How the tasks' losses are combined. From upgrad on, it needs TorchJD.
        lr: The tail's learning rate. By default set by the depth.
        head_lr_factor: The heads' rate as a multiple of the tail's. By default set by the depth.
        epochs: Passes over the data. By default 12 for token, else 8; more on a small set.
        batch_size: Images in a step. By default 64, or fewer on a small set.
        optimizer: The optimiser.
        momentum: SGD's momentum, or AdamW's first beta.
        weight_decay: The pull on weights towards 0. By default 0.05 for adamw and 0 for sgd.
        schedule: How the rate moves.
        step_epochs: The step schedule divides the rate by ten this often.
        label_smoothing: The share of a target spread over all labels. By default set by the depth.
        balance: Weigh rows so that rare labels count. By default where one label has 90% of a task.
        augmentation: Random flips, crops, or both. By default crop for labels at depths partial and
            full.
        score: What ranks epochs and trials: a name from metrics, or for single labels accuracy,
            balanced_accuracy or macro_f1. By default accuracy, balanced where one label has 90% of a
            task.
        precision: With auto, training uses bfloat16 where the hardware has it.
        device: One of auto, cpu, mps, cuda, cuda:N.
        register: Make the model a version in the registry.
        refit: Train the model again, with a test split also on the validation rows. By default for an
            ensemble, and for train at depths token and neck.
        folds: Rank on out-of-fold answers for every row outside the test split.
        start_from: A run on the same data, whose best weights to start from.
        preset: With best, the study also selects the backbone and the image size.
        trials: How many trials the study has, unless it is a grid.
        search: Ranges: {lr: {low: 0.0001, high: 0.01, log: true}, batch_size: [32, 64]}.
        sampler: One of tpe, random and grid, or an Optuna sampler, as optuna.samplers:GPSampler.
        repeats: The seeds on which each combination of a grid trains.
        objectives: Search the tasks' mean score, or each task's score as an objective of its own.
        blend: Make the model a blend of several trials, not the best one alone.
        prune: Stop trials that fall behind.
        pruner: An Optuna pruner in place of the default, as optuna.pruners:MedianPruner.
        timeout: End the search after this many seconds.
        sample: Search on this many training rows, then train on all. By default 4,000, if a search of
            the starts has over 8,000.
        workers: Processes that run trials. By default this one, or one for each Ray node.
        ray: The address of a Ray cluster to run on.
    """

def train(
    data: Data = None,
    *,
    config: File = None,
    resume: str | None = None,
    root: str | Path | None = None,
    tasks: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    skip_unreadable: bool | None = False,
    label_names: str | Mapping[str, Any] | None = None,
    label_case: Literal["auto", "keep", "merge"] | None = "auto",
    val: Data = None,
    test: Data = None,
    item: str | None = None,
    inputs: str | Sequence[str] | None = None,
    hierarchy: str | Sequence[str] | None = ("auto",),
    seed: int | None = 0,
    split_seed: int | None = None,
    name: str | None = None,
    promote: bool | None = False,
    experiment: str | None = None,
    run_name: str | None = None,
    tag: str | Mapping[str, Any] | None = None,
    gallery: bool | None = None,
    slice_by: str | None = None,
    backbone: str | None = "vit_small_patch14_dinov2.lvd142m",
    backbone_file: str | Path | None = None,
    pretrained: bool | None = True,
    depth: Literal["token", "neck", "partial", "full"] | None = None,
    blocks: int | None = None,
    tail_start: int | None = None,
    rank: int | None = None,
    patch_precision: Literal["int8", "fp16"] | None = None,
    trunk_precision: Literal["int8", "fp32"] | None = None,
    image_size: int | str | None = 224,
    normalise: bool | None = True,
    neck: Literal["nonlinear", "linear"] | None = "nonlinear",
    neck_width: int | None = 512,
    loss: Any | None = None,
    metrics: Any | None = None,
    transform: Any | None = None,
    views: int | None = None,
    callbacks: Any | None = None,
    weights: str | Mapping[str, float] | None = None,
    importance: str | Mapping[str, float] | None = None,
    weighting: Literal[
        "fixed",
        "uncertainty",
        "upgrad",
        "pcgrad",
        "cagrad",
        "mgda",
        "dualproj",
        "aligned_mtl",
        "imtl_g",
        "config",
        "graddrop",
        "fairgrad",
        "gradvac",
        "nash_mtl",
    ]
    | None = "fixed",
    lr: float | None = None,
    head_lr_factor: float | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    optimizer: Literal["adamw", "sgd"] | None = "adamw",
    momentum: float | None = 0.9,
    weight_decay: float | None = None,
    schedule: Literal["one_cycle", "step", "constant"] | None = "one_cycle",
    step_epochs: int | None = 7,
    label_smoothing: float | None = None,
    balance: bool | None = None,
    augmentation: Literal["none", "flip", "crop", "crop_flip"] | None = None,
    score: str | None = None,
    precision: Literal["auto", "fp32"] | None = "auto",
    device: str | None = "auto",
    register: bool | None = True,
    refit: bool | None = None,
    folds: int | None = None,
    start_from: str | None = None,
) -> TrainResult:
    """Train once, and register the model. `config` and `resume` are as for `tune`.

    Args:
        data: A table, directory or archive: its path, or its s3:// or like URL. Several are combined:
            repeat the option, or write a.csv,b.csv.
        root: The folder that paths start from, if not the table's.
        tasks: The columns to learn, with their kinds where those are unclear, as
            dx,age:number,tags:set. Yes-or-no columns make one task as found=a+b+c:set.
        group: Columns, directory levels or a part of the file name whose rows share a split, as
            patient,level2,name:REGEX. Or none. By default, the subjects are detected.
        exclude: Subdirectories of the data, or files near it, to skip, as runs,old.csv. Or none.
        path_column: The column that names the images, if several do. Or several, as front,back.
        split_column: The column of your own splits; fold:val=0,test=1 says which is which. Or none, to
            draw new splits.
        encoding: The text encoding of the tables and of the names in archives, if not UTF-8.
        skip_unreadable: Go on without the images that can't be read.
        label_names: Names for numbered labels: {species: [rabbits, rats]}.
        label_case: Whether AA and Aa are kept apart, if both are common.
        val: Validation data. By default, held out from the data.
        test: Test data. Held out from the data if it has no splits.
        item: The column whose rows show one item, such as a house. They share a split, and a task that
            is constant within items is predicted from all of their images.
        inputs: Columns to predict from as well as the images, as area,bedrooms,zipcode:category.
        hierarchy: Tasks that determine others, as species:class,... Or auto, or none.
        seed: The seed of training and of the search.
        split_seed: Draws other splits. By default that of the name's last version, or 0.
        name: The registered model. By default the data's folder name.
        promote: Move @champion if the new version passes a non-inferiority test.
        experiment: The MLflow experiment. By default the active run's, or else the model's name.
        run_name: The run's name. By default the command and the model.
        tag: Tags for the run, as key=value. Repeat the option, or write a=1,b=2.
        gallery: Store photos, thumbnails and file names with the run. By default on a local store only.
        slice_by: A column or a directory level. Each of its values also gets scores of its own.
        backbone: A timm or torchvision model name.
        backbone_file: The backbone's weights, in place of a download.
        pretrained: Start from the backbone's weights, not from random ones.
        depth: What trains. By default token for plain ViTs, else neck.
        blocks: Blocks or stages that train. By default 2 for token, a third for partial.
        tail_start: The block, from 0, at which a token tail begins. By default a study searches it.
        rank: A token tail's update rank; 0 trains whole matrices. By default 32 for trials, else 0.
        patch_precision: How a token tail's patches are cached and served. By default int8.
        trunk_precision: The trunk's arithmetic. By default int8 for the default model on a CPU, else
            fp32.
        image_size: What images are resized to: a side, or height x width.
        normalise: Apply the backbone's own mean and deviation to the pixels.
        neck: The shared layer of depth neck.
        neck_width: The width of that layer.
        loss: A loss for all tasks, or by task: focal, or dx=focal,age=my_module:MyLoss.
        metrics: Further metrics, for all tasks or by task: sklearn.metrics:cohen_kappa_score.
        transform: An augmentation of PIL images, as my_module:transform. It replaces augmentation.
        views: Cached views of each training image from the transform. By default 3.
        callbacks: Code to call before and after training and after each epoch, as my_module:MyCallback.
        weights: The tasks' loss weights, as a=0.1,b=0.9. By default equal.
        importance: How much tasks count in ranking, blending and promotion, as a=3. By default 1 each.
        weighting: How the tasks' losses are combined. From upgrad on, it needs TorchJD.
        lr: The tail's learning rate. By default set by the depth.
        head_lr_factor: The heads' rate as a multiple of the tail's. By default set by the depth.
        epochs: Passes over the data. By default 12 for token, else 8; more on a small set.
        batch_size: Images in a step. By default 64, or fewer on a small set.
        optimizer: The optimiser.
        momentum: SGD's momentum, or AdamW's first beta.
        weight_decay: The pull on weights towards 0. By default 0.05 for adamw and 0 for sgd.
        schedule: How the rate moves.
        step_epochs: The step schedule divides the rate by ten this often.
        label_smoothing: The share of a target spread over all labels. By default set by the depth.
        balance: Weigh rows so that rare labels count. By default where one label has 90% of a task.
        augmentation: Random flips, crops, or both. By default crop for labels at depths partial and
            full.
        score: What ranks epochs and trials: a name from metrics, or for single labels accuracy,
            balanced_accuracy or macro_f1. By default accuracy, balanced where one label has 90% of a
            task.
        precision: With auto, training uses bfloat16 where the hardware has it.
        device: One of auto, cpu, mps, cuda, cuda:N.
        register: Make the model a version in the registry.
        refit: Train the model again, with a test split also on the validation rows. By default for an
            ensemble, and for train at depths token and neck.
        folds: Rank on out-of-fold answers for every row outside the test split.
        start_from: A run on the same data, whose best weights to start from.
    """

def evaluate(
    model_uri: str,
    data: Data = None,
    *,
    config: File = None,
    root: str | Path | None = None,
    tasks: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    skip_unreadable: bool | None = False,
    label_names: str | Mapping[str, Any] | None = None,
    label_case: Literal["auto", "keep", "merge"] | None = "auto",
    experiment: str | None = None,
    run_name: str | None = None,
    tag: str | Mapping[str, Any] | None = None,
    gallery: bool | None = None,
    slice_by: str | None = None,
    target_accuracy: float | None = None,
    device: str | None = "cpu",
    split: Literal["train", "val", "test"] | None = None,
) -> EvaluateResult:
    """Score a model on labelled images.

    Args:
        data: A table, directory or archive: its path, or its s3:// or like URL. Several are combined:
            repeat the option, or write a.csv,b.csv.
        root: The folder that paths start from, if not the table's.
        tasks: The model's own tasks, which are the default.
        group: Columns, directory levels or a part of the file name whose rows share a split, as
            patient,level2,name:REGEX. Or none. By default, the subjects are detected.
        exclude: Subdirectories of the data, or files near it, to skip, as runs,old.csv. Or none.
        path_column: The column that names the images, if several do. Or several, as front,back.
        split_column: The column of your own splits; fold:val=0,test=1 says which is which. Or none, to
            draw new splits.
        encoding: The text encoding of the tables and of the names in archives, if not UTF-8.
        skip_unreadable: Go on without the images that can't be read.
        label_names: Names for numbered labels: {species: [rabbits, rats]}.
        label_case: Whether AA and Aa are kept apart, if both are common.
        experiment: The MLflow experiment. By default the active run's, or else the model's name.
        run_name: The run's name. By default the command and the model.
        tag: Tags for the run, as key=value. Repeat the option, or write a=1,b=2.
        gallery: Store photos, thumbnails and file names with the run. By default on a local store only.
        slice_by: A column or a directory level. Each of its values also gets scores of its own.
        target_accuracy: Mark the answers that a person should see, so that the rest reach this, such as
            0.95.
        device: Where the model runs: cpu, or cuda or cuda:N with onnxruntime-gpu.
        split: The split to score, if the data has splits. By default test, else val.
    """

def predict(
    model_uri: str,
    images: Data | Iterable[Data],
    *,
    config: File = None,
    target_accuracy: float | None = None,
    device: str | None = "cpu",
    embedding: bool | None = False,
    frozen_embedding: bool | None = False,
    root: str | Path | None = None,
    path_column: str | None = None,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Label images. An unreadable file's row has no labels, and its `error` says why.

    Args:
        target_accuracy: Mark the answers that a person should see, so that the rest reach this, such as
            0.95.
        device: Where the model runs: cpu, or cuda or cuda:N with onnxruntime-gpu.
        embedding: Add each image's embedding, as a JSON list.
        frozen_embedding: Add the frozen trunk's embedding, which has seen no label, for stacking.
        root: The directory that a table's paths start from, if not its own.
        path_column: The column of a table that names the images, if several do.
        encoding: The encoding of tables and of names in archives, if not UTF-8.
    """

def explain(
    model_uri: str,
    images: Data | Iterable[Data],
    *,
    config: File = None,
    out: str | Path | None = None,
    neighbours: int | None = 4,
    encoding: str | None = None,
) -> ExplainResult:
    """Write a page with each task's heat map for each image, and the nearest training images.

    Args:
        out: The page to write. By default explanation.html here.
        neighbours: How many of the nearest training images to show beside each image.
        encoding: The encoding of the names in archives, if not UTF-8.
    """

def export(
    model_uri: str,
    *,
    config: File = None,
    out: str | Path | None = None,
    precision: Literal["auto", "fp32", "fp16", "int8"] | None = "auto",
) -> ExportResult:
    """Write a model to the folder `out` as one ONNX file, with its labels and a page on how to call it.

    Args:
        out: The folder for the graph, its labels and its page.
        precision: The graph's arithmetic. auto is the one that the model was scored in.
    """

def check(
    data: Data = None,
    *,
    config: File = None,
    root: str | Path | None = None,
    tasks: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    skip_unreadable: bool | None = False,
    label_names: str | Mapping[str, Any] | None = None,
    label_case: Literal["auto", "keep", "merge"] | None = "auto",
    val: Data = None,
    test: Data = None,
    item: str | None = None,
    inputs: str | Sequence[str] | None = None,
    hierarchy: str | Sequence[str] | None = ("auto",),
    seed: int | None = 0,
    split_seed: int | None = None,
    backbone: str | None = "vit_small_patch14_dinov2.lvd142m",
    backbone_file: str | Path | None = None,
    pretrained: bool | None = True,
    depth: Literal["token", "neck", "partial", "full"] | None = None,
    blocks: int | None = None,
    tail_start: int | None = None,
    rank: int | None = None,
    patch_precision: Literal["int8", "fp16"] | None = None,
    trunk_precision: Literal["int8", "fp32"] | None = None,
    image_size: int | str | None = 224,
    normalise: bool | None = True,
    neck: Literal["nonlinear", "linear"] | None = "nonlinear",
    neck_width: int | None = 512,
    name: str | None = None,
    picture: str | Path | None = None,
    out: str | Path | None = None,
    device: str | None = "auto",
) -> CheckResult:
    """Find unreadable files, copies, leaks and likely wrong labels.

    Args:
        data: A table, directory or archive: its path, or its s3:// or like URL. Several are combined:
            repeat the option, or write a.csv,b.csv.
        root: The folder that paths start from, if not the table's.
        tasks: The columns to learn, with their kinds where those are unclear, as
            dx,age:number,tags:set. Yes-or-no columns make one task as found=a+b+c:set.
        group: Columns, directory levels or a part of the file name whose rows share a split, as
            patient,level2,name:REGEX. Or none. By default, the subjects are detected.
        exclude: Subdirectories of the data, or files near it, to skip, as runs,old.csv. Or none.
        path_column: The column that names the images, if several do. Or several, as front,back.
        split_column: The column of your own splits; fold:val=0,test=1 says which is which. Or none, to
            draw new splits.
        encoding: The text encoding of the tables and of the names in archives, if not UTF-8.
        skip_unreadable: Go on without the images that can't be read.
        label_names: Names for numbered labels: {species: [rabbits, rats]}.
        label_case: Whether AA and Aa are kept apart, if both are common.
        val: Validation data. By default, held out from the data.
        test: Test data. Held out from the data if it has no splits.
        item: The column whose rows show one item, such as a house. They share a split, and a task that
            is constant within items is predicted from all of their images.
        inputs: Columns to predict from as well as the images, as area,bedrooms,zipcode:category.
        hierarchy: Tasks that determine others, as species:class,... Or auto, or none.
        seed: The seed of training and of the search.
        split_seed: Draws other splits. By default that of the name's last version, or 0.
        backbone: A timm or torchvision model name.
        backbone_file: The backbone's weights, in place of a download.
        pretrained: Start from the backbone's weights, not from random ones.
        depth: What trains. By default token for plain ViTs, else neck.
        blocks: Blocks or stages that train. By default 2 for token, a third for partial.
        tail_start: The block, from 0, at which a token tail begins. By default a study searches it.
        rank: A token tail's update rank; 0 trains whole matrices. By default 32 for trials, else 0.
        patch_precision: How a token tail's patches are cached and served. By default int8.
        trunk_precision: The trunk's arithmetic. By default int8 for the default model on a CPU, else
            fp32.
        image_size: What images are resized to: a side, or height x width.
        normalise: Apply the backbone's own mean and deviation to the pixels.
        neck: The shared layer of depth neck.
        neck_width: The width of that layer.
        name: The registered model whose splits a run would inherit.
        picture: Where the picture of suspect labels goes. By default a new file here.
        out: Where the batch of suspect labels goes. By default beside the picture, as .csv.
        device: One of auto, cpu, mps, cuda, cuda:N.
    """

def select(
    data: Data = None,
    *,
    config: File = None,
    pool: Data = None,
    count: int | None = 20,
    out: str | Path | None = None,
    random_fraction: float | None = None,
    label_studio: bool | None = False,
    importance: str | Mapping[str, float] | None = None,
    root: str | Path | None = None,
    tasks: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    skip_unreadable: bool | None = False,
    label_names: str | Mapping[str, Any] | None = None,
    label_case: Literal["auto", "keep", "merge"] | None = "auto",
    val: Data = None,
    test: Data = None,
    item: str | None = None,
    inputs: str | Sequence[str] | None = None,
    hierarchy: str | Sequence[str] | None = ("auto",),
    seed: int | None = 0,
    split_seed: int | None = None,
    experiment: str | None = None,
    run_name: str | None = None,
    tag: str | Mapping[str, Any] | None = None,
    gallery: bool | None = None,
    backbone: str | None = "vit_small_patch14_dinov2.lvd142m",
    backbone_file: str | Path | None = None,
    pretrained: bool | None = True,
    depth: Literal["token", "neck", "partial", "full"] | None = None,
    blocks: int | None = None,
    tail_start: int | None = None,
    rank: int | None = None,
    patch_precision: Literal["int8", "fp16"] | None = None,
    trunk_precision: Literal["int8", "fp32"] | None = None,
    image_size: int | str | None = 224,
    normalise: bool | None = True,
    neck: Literal["nonlinear", "linear"] | None = "nonlinear",
    neck_width: int | None = 512,
    name: str | None = None,
    device: str | None = "auto",
) -> SelectResult:
    """Choose the unlabelled images to label next, and write them to `out` as a batch to fill in.

    Args:
        pool: Unlabelled images: a directory, archive or table. Unlabelled rows of the data are too.
        count: How many images to select.
        out: The batch to write, a .csv file. By default a new one here.
        random_fraction: The part of the batch that is drawn at random, for the held-out splits. By
            default 0.2; 0.5 until 50 labelled images can be held out; 0 if you have a validation split.
        label_studio: Also write Label Studio tasks and a labelling config.
        importance: How much tasks count in the selection, as a=3. By default 1 each.
        data: A table, directory or archive: its path, or its s3:// or like URL. Several are combined:
            repeat the option, or write a.csv,b.csv.
        root: The folder that paths start from, if not the table's.
        tasks: The columns to learn, with their kinds where those are unclear, as
            dx,age:number,tags:set. Yes-or-no columns make one task as found=a+b+c:set.
        group: Columns, directory levels or a part of the file name whose rows share a split, as
            patient,level2,name:REGEX. Or none. By default, the subjects are detected.
        exclude: Subdirectories of the data, or files near it, to skip, as runs,old.csv. Or none.
        path_column: The column that names the images, if several do. Or several, as front,back.
        split_column: The column of your own splits; fold:val=0,test=1 says which is which. Or none, to
            draw new splits.
        encoding: The text encoding of the tables and of the names in archives, if not UTF-8.
        skip_unreadable: Go on without the images that can't be read.
        label_names: Names for numbered labels: {species: [rabbits, rats]}.
        label_case: Whether AA and Aa are kept apart, if both are common.
        val: Validation data. By default, held out from the data.
        test: Test data. Held out from the data if it has no splits.
        item: The column whose rows show one item, such as a house. They share a split, and a task that
            is constant within items is predicted from all of their images.
        inputs: Columns to predict from as well as the images, as area,bedrooms,zipcode:category.
        hierarchy: Tasks that determine others, as species:class,... Or auto, or none.
        seed: The seed of training and of the search.
        split_seed: Draws other splits. By default that of the name's last version, or 0.
        experiment: The MLflow experiment. By default the active run's, or else the model's name.
        run_name: The run's name. By default the command and the model.
        tag: Tags for the run, as key=value. Repeat the option, or write a=1,b=2.
        gallery: Store photos, thumbnails and file names with the run. By default on a local store only.
        backbone: A timm or torchvision model name.
        backbone_file: The backbone's weights, in place of a download.
        pretrained: Start from the backbone's weights, not from random ones.
        depth: What trains. By default token for plain ViTs, else neck.
        blocks: Blocks or stages that train. By default 2 for token, a third for partial.
        tail_start: The block, from 0, at which a token tail begins. By default a study searches it.
        rank: A token tail's update rank; 0 trains whole matrices. By default 32 for trials, else 0.
        patch_precision: How a token tail's patches are cached and served. By default int8.
        trunk_precision: The trunk's arithmetic. By default int8 for the default model on a CPU, else
            fp32.
        image_size: What images are resized to: a side, or height x width.
        normalise: Apply the backbone's own mean and deviation to the pixels.
        neck: The shared layer of depth neck.
        neck_width: The width of that layer.
        name: The model that the labels are for, which names the experiment and its learning curve.
        device: One of auto, cpu, mps, cuda, cuda:N.
    """

def augment(
    data: Data = None,
    *,
    config: File = None,
    root: str | Path | None = None,
    tasks: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    skip_unreadable: bool | None = False,
    label_names: str | Mapping[str, Any] | None = None,
    label_case: Literal["auto", "keep", "merge"] | None = "auto",
    out: str | Path | None = None,
    times: int | None = 1,
    seed: int | None = 0,
    crop: bool | None = True,
    colour: bool | None = False,
    rotate: bool | None = True,
    half_turns: bool | None = False,
    perspective: bool | None = True,
) -> AugmentResult:
    """Write altered copies of the training images to `out`, and a table of them.

    Args:
        data: A table, directory or archive: its path, or its s3:// or like URL. Several are combined:
            repeat the option, or write a.csv,b.csv.
        root: The folder that paths start from, if not the table's.
        tasks: The columns to learn, with their kinds where those are unclear, as
            dx,age:number,tags:set. Yes-or-no columns make one task as found=a+b+c:set.
        group: Columns, directory levels or a part of the file name whose rows share a split, as
            patient,level2,name:REGEX. Or none. By default, the subjects are detected.
        exclude: Subdirectories of the data, or files near it, to skip, as runs,old.csv. Or none.
        path_column: The column that names the images, if several do. Or several, as front,back.
        split_column: The column of your own splits; fold:val=0,test=1 says which is which. Or none, to
            draw new splits.
        encoding: The text encoding of the tables and of the names in archives, if not UTF-8.
        skip_unreadable: Go on without the images that can't be read.
        label_names: Names for numbered labels: {species: [rabbits, rats]}.
        label_case: Whether AA and Aa are kept apart, if both are common.
        out: The folder for the copies and their table.
        times: How many copies each training image gets.
        seed: The seed of the alterations.
        crop: Crop at random. Off unless given, if a task is a set or a number.
        colour: Shift each colour channel. Wrong for labels that name a colour.
        rotate: Rotate by up to 15° either way, and scale.
        half_turns: Rotate by up to 180°. Wrong for digits, or left and right.
        perspective: Warp the perspective.
    """

def register(
    run_id: str,
    *,
    name: str | None = None,
    promote: bool | None = False,
    loss: Any | None = None,
    metrics: Any | None = None,
    transform: Any | None = None,
    alias: str | None = None,
    data: Data = None,
    val: Data = None,
    test: Data = None,
    root: str | Path | None = None,
    device: str | None = "auto",
) -> TrainResult:
    """Make a trial or a training run a version of a model.

    Args:
        name: The registered model. By default the run's own.
        promote: Move @champion if the new version passes a non-inferiority test.
        loss: A loss for all tasks, or by task: focal, or dx=focal,age=my_module:MyLoss.
        metrics: Further metrics, for all tasks or by task: sklearn.metrics:cohen_kappa_score.
        transform: An augmentation of PIL images, as my_module:transform. It replaces augmentation.
        alias: The version's alias. By default champion if it is the first, else challenger.
        data: Where the run's data is now, if not where it was.
        val: The same for its validation data.
        test: The same for its test data.
        root: The same for the folder that its paths start from.
        device: One of auto, cpu, mps, cuda, cuda:N.
    """

def load_network(model_uri: str, *, backbone_file: File = None) -> WholeNetwork:
    """Load a model as a `torch.nn.Module` from pixels to logits. It needs none of the training data.

    The backbone's weights are loaded as they were for training. `backbone_file` says where they are now.
    """

def draw_demo(folder: str | Path, *, count: int = 360, seed: int = 0) -> Path:
    """Draw synthetic animals as `folder/Mammals/rabbits/000.jpg`, to try things on. Returns the folder."""

def compare(
    model_a: str,
    model_b: str,
    data: Data = None,
    *,
    config: File = None,
    root: str | Path | None = None,
    tasks: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    skip_unreadable: bool | None = False,
    label_names: str | Mapping[str, Any] | None = None,
    label_case: Literal["auto", "keep", "merge"] | None = "auto",
    experiment: str | None = None,
    run_name: str | None = None,
    tag: str | Mapping[str, Any] | None = None,
    gallery: bool | None = None,
    split: Literal["train", "val", "test"] | None = None,
) -> CompareResult:
    """Score two models on the same labelled images, which neither has seen.

    Args:
        data: A table, directory or archive: its path, or its s3:// or like URL. Several are combined:
            repeat the option, or write a.csv,b.csv.
        root: The folder that paths start from, if not the table's.
        tasks: The tasks to compare. By default all that both models answer.
        group: Columns, directory levels or a part of the file name whose rows share a split, as
            patient,level2,name:REGEX. Or none. By default, the subjects are detected.
        exclude: Subdirectories of the data, or files near it, to skip, as runs,old.csv. Or none.
        path_column: The column that names the images, if several do. Or several, as front,back.
        split_column: The column of your own splits; fold:val=0,test=1 says which is which. Or none, to
            draw new splits.
        encoding: The text encoding of the tables and of the names in archives, if not UTF-8.
        skip_unreadable: Go on without the images that can't be read.
        label_names: Names for numbered labels: {species: [rabbits, rats]}.
        label_case: Whether AA and Aa are kept apart, if both are common.
        experiment: The MLflow experiment. By default the active run's, or else the model's name.
        run_name: The run's name. By default the command and the model.
        tag: Tags for the run, as key=value. Repeat the option, or write a=1,b=2.
        gallery: Store photos, thumbnails and file names with the run. By default on a local store only.
        split: The split to compare on, if the data has splits. By default test, else val.
    """

def promote(model_uri: str) -> PromoteResult:
    """Move @champion to a version, newer or older."""

def clean(*, yes: bool = False, name: str | None = None, keep: int | None = 3) -> CleanResult:
    """List the store's pruned trials, old versions and half-logged models. With `yes=True`, delete them.

    Args:
        name: Clean only this registered model and its studies. Required on a server.
        keep: How many of each model's newest versions to keep.
    """
