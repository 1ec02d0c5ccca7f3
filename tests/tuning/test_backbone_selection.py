"""The selection of the backbone and the image size: its candidates, its probe, its rule and its stage."""

import json
from dataclasses import replace

import huggingface_hub.constants
import mlflow
import numpy as np
import pytest
import timm
import torch
import yaml
from safetensors.torch import save_file

import mtl_core
from mtl_core.data.dataset import Dataset
from mtl_core.data.image_ref import ImageRef
from mtl_core.errors import MtlError
from mtl_core.reports.backbone_selection import BackboneSelection
from mtl_core.settings.commands import TuneSettings
from mtl_core.settings.model import DEFAULT_BACKBONE
from mtl_core.statistics.intervals import Gain
from mtl_core.tasks import get_task_type_by_name
from mtl_core.tuning.backbones import candidates
from mtl_core.tuning.backbones.candidates import PRESET_BACKBONES, PRESET_IMAGE_SIZES, SelectionRequest
from mtl_core.tuning.backbones.probe import compute_probe_scores, shuffle_rows
from mtl_core.tuning.backbones.selection import decide_candidate, list_sample_sizes
from mtl_core.tuning.backbones.stage import BackboneStage

# In ascending order of cost. BLIND ignores the image, and the weights of UNCACHED are unavailable.
BLIND, INFORMATIVE, COSTLY, UNCACHED = (
    "test_vit.r160_in1k",
    "test_vit2.r160_in1k",
    "test_vit3.r160_in1k",
    "test_resnet.r160_in1k",
)


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """A Hugging Face cache with random weights for three tiny ViTs, and no access to the hub."""
    for name in (BLIND, INFORMATIVE, COSTLY):
        repository = tmp_path / "hub" / f"models--timm--{name}"
        (repository / "snapshots" / "0").mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("0")
        torch.manual_seed(0)
        weights = timm.create_model(name).state_dict()
        if name == BLIND:
            weights["patch_embed.proj.weight"].zero_()
        save_file(weights, repository / "snapshots" / "0" / "model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def build_dataset(columns, splits=None, groups=None):
    """Build a dataset without image files. `columns` maps `name:type` to cells."""
    row_count = len(next(iter(columns.values())))
    return Dataset(
        name="synthetic",
        tasks=tuple(
            get_task_type_by_name(key.partition(":")[2]).create_task(key, list(filter(None, cells)))
            for key, cells in columns.items()
        ),
        images=tuple(ImageRef(str(row), str(row)) for row in range(row_count)),
        cells=tuple(map(tuple, columns.values())),
        splits=np.array(["train"] * row_count if splits is None else splits),
        groups=np.arange(row_count) if groups is None else groups,
    )


def run_stage(shapes, **options):
    stage = BackboneStage(TuneSettings(data=shapes, register=False, **{"image_size": 48} | options))
    plan, _ = stage.create_plan(None)
    return plan, stage.selection


@pytest.mark.parametrize("options", [{}, {"preset": "default"}, {"search": {"image_size": [112, 224]}}])
def test_request_is_none_without_preset_or_searched_backbone(options):
    assert SelectionRequest.from_settings(TuneSettings(**options)) is None


@pytest.mark.parametrize(
    ("options", "backbones", "image_sizes"),
    [
        ({}, PRESET_BACKBONES, PRESET_IMAGE_SIZES),
        ({"backbone": "resnet18"}, ("resnet18",), PRESET_IMAGE_SIZES),
        ({"backbone_file": "weights.safetensors"}, (DEFAULT_BACKBONE,), PRESET_IMAGE_SIZES),
        ({"image_size": 224}, PRESET_BACKBONES, ()),
        ({"search": {"image_size": [112, 224]}}, PRESET_BACKBONES, ()),
        ({"search": {"backbone": ["a", "b", "a"]}}, ("a", "b"), PRESET_IMAGE_SIZES),
        ({"search": {"backbone": ["a", "b"]}, "preset": None}, ("a", "b"), ()),
        (
            {"backbone": DEFAULT_BACKBONE, "image_size": 224, "filled_in": {"rows": 9}},
            PRESET_BACKBONES,
            PRESET_IMAGE_SIZES,
        ),
    ],
)
def test_request_varies_only_settings_that_are_not_provided(options, backbones, image_sizes):
    request = SelectionRequest.from_settings(TuneSettings(**{"preset": "best"} | options))
    assert (request.backbones, request.image_sizes) == (backbones, image_sizes)
    assert SelectionRequest.from_settings(request.settings) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "best", "start_from": "abc"}, "--start-from abc"),
        ({"preset": "best", "pretrained": False}, "--no-pretrained"),
        ({"search": {"backbone": {"low": 1, "high": 2}}}, "range"),
        ({"search": {"backbone": [["a"]]}}, "Invalid backbone"),
        ({"search": {"backbone": ["a", "b"]}, "backbone_file": "w.pt"}, "w.pt"),
    ],
)
def test_request_rejects_contradictory_settings(options, message):
    with pytest.raises(MtlError, match=message):
        SelectionRequest.from_settings(TuneSettings(**options))


def test_shuffle_rows_excludes_test_augmented_and_unlabeled_rows():
    dataset = build_dataset({"a:label": ["x", "y", "x", "", "y"]}, ["train", "val", "test", "train", "train"])
    assert sorted(shuffle_rows(replace(dataset, augmented_rows=(4,)), (), 0)) == [0, 1]


def test_shuffle_rows_favors_rare_labels_of_balanced_tasks():
    dataset = build_dataset({"a:label": ["rare"] * 40 + ["frequent"] * 1960})
    rare_counts = [(shuffle_rows(dataset, tasks, 0)[:200] < 40).sum() for tasks in ((), ("a:label",))]
    assert rare_counts[0] < 12
    assert rare_counts[1] > 30


def test_probe_uses_the_informative_feature_set_of_each_task_type():
    rng = np.random.default_rng(0)
    factors = rng.integers(3, size=(3, 150))
    dataset = build_dataset(
        {
            "a:label": [str(value) if row % 5 else "" for row, value in enumerate(factors[0])],
            "b:set": [json.dumps(["x", "y", "z"][: value + 1]) for value in factors[1]],
            "c:number": [str(value) for value in factors[2]],
        }
    )
    feature_sets = [np.eye(3)[factor] + 0.05 * rng.standard_normal((150, 3)) for factor in factors]
    scores = compute_probe_scores(feature_sets, dataset, np.arange(150))
    assert np.flatnonzero(np.isnan(scores).any(axis=1)).tolist() == list(range(0, 150, 5))
    assert (np.nanmean(scores, axis=0) > 0.85).all()
    assert np.nanmean(compute_probe_scores(feature_sets[1:], dataset, np.arange(150))[:, 0]) < 0.55


def test_probe_gets_no_credit_for_memorizing_groups():
    rng, groups = np.random.default_rng(0), np.arange(200) // 4
    dataset = build_dataset({"a:label": rng.integers(4, size=50)[groups].astype(str).tolist()}, groups=groups)
    assert compute_probe_scores([rng.standard_normal((50, 64))[groups]], dataset, np.arange(200)).mean() < 0.5


@pytest.mark.parametrize(
    ("value", "radius", "expected"),
    [(0.08, 0.03, True), (0.04, 0.05, None), (0.0, 0.02, False), (-0.05, 0.02, False), (0.005, 0.002, False)],
)
def test_decide_candidate_requires_a_significant_and_large_gain(value, radius, expected):
    gain = Gain(value, (value - radius, value + radius), abs(value) <= radius, 0, 0)
    assert decide_candidate(gain) is expected


@pytest.mark.parametrize(
    ("row_count", "expected"),
    [(72, [72]), (1000, [300, 600, 1000]), (5000, [1000, 2000, 3000]), (200_000, [3000])],
)
def test_sample_sizes_grow_with_the_data_and_are_bounded(row_count, expected):
    assert list_sample_sizes(row_count) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("client", "offline_hub")
class TestBackboneStage:
    def test_cheaper_backbone_is_kept_without_a_gain(self, shapes):
        plan, selection = run_stage(shapes, tasks="colour", search={"backbone": [COSTLY, INFORMATIVE]})
        assert [candidate.backbone for candidate in selection.candidates] == [INFORMATIVE, COSTLY]
        assert plan.config.trunk.backbone == selection.backbone == INFORMATIVE

    def test_image_sizes_are_limited_to_the_resolution_of_the_data(self, shapes, monkeypatch):
        monkeypatch.setattr(candidates, "PRESET_IMAGE_SIZES", (64, 48))
        request = SelectionRequest.from_settings(TuneSettings(preset="best"))
        plan, _ = run_stage(shapes, backbone=BLIND)
        assert request.list_image_sizes(plan.dataset, np.arange(5)) == [48]

    def test_timeout_skips_the_probes_and_shortens_the_search(self, shapes):
        plan, selection = run_stage(shapes, search={"backbone": [BLIND, INFORMATIVE]}, timeout=0.002)
        assert (selection.backbone, selection.candidates, len(selection.notes)) == (BLIND, [], 1)
        assert plan.resolved.search.timeout == pytest.approx(0.001)

    @pytest.mark.parametrize(
        ("names", "message"), [([BLIND, "test_vitt"], "test_vitt"), ([UNCACHED], "--backbone-file")]
    )
    def test_misspelled_or_only_unavailable_backbones_raise(self, shapes, names, message):
        with pytest.raises(MtlError, match=message):
            run_stage(shapes, search={"backbone": names})

    def test_study_trains_logs_and_repeats_the_winner(self, client, shapes, list_children, monkeypatch):
        monkeypatch.setattr(candidates, "PRESET_BACKBONES", (BLIND, UNCACHED, INFORMATIVE))
        options = {"preset": "best", "image_size": 48, "trials": 1, "epochs": 1, "register": False}
        result = mtl_core.tune(shapes, **options)
        selection = result.backbone_selection
        assert selection.backbone == INFORMATIVE
        assert selection.candidates[1].gain.interval[0] > 0.2
        assert selection.candidates[1].rows == 72
        assert [UNCACHED in note for note in selection.notes] == [True]
        assert BackboneSelection.from_dict(selection.to_dict()) == selection
        assert selection.candidates[0].label in repr(result)
        assert client.get_run(result.run_id).data.params["preset"] == "best"
        stored = yaml.safe_load(mlflow.artifacts.load_text(f"runs:/{result.run_id}/settings.yaml"))
        assert (stored["backbone"], stored["preset"]) == (INFORMATIVE, None)

        monkeypatch.setattr(candidates, "PRESET_BACKBONES", (BLIND, COSTLY))
        assert mtl_core.tune(shapes, resume=result.run_id, **options).backbone_selection == selection
        probes = list_children(client, result.run_id, "probe")
        assert [(run.data.params["backbone"], run.data.tags["selected"]) for run in probes] == [
            (BLIND, "false"),
            (INFORMATIVE, "true"),
        ]
        with pytest.raises(MtlError, match=COSTLY):
            mtl_core.tune(resume=result.run_id, search={"backbone": [COSTLY]})
