import math
import re
import shutil
from dataclasses import replace
from datetime import UTC, datetime
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from mtl_core.data.dataset import Dataset
from mtl_core.data.loading import load_dataset
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.hierarchy import HierarchyEdge
from mtl_core.inference.task import Task
from mtl_core.reports.report import render_report
from mtl_core.reports.schema import Report, StudySummary, TrialSummary
from mtl_core.reports.tables import build_stage_table
from mtl_core.reports.verdict import describe_mean_score, format_study_verdict
from mtl_core.settings.data import DataSettings
from mtl_core.statistics.intervals import Gain
from mtl_core.tasks.scoring import align_outputs, score_tasks
from mtl_core.version import VERSION

pytestmark = pytest.mark.filterwarnings("error")

MARKUP = "\"'><script>x"
TASK_SECTIONS = ["Where the model fails", "Calibration and selective prediction", "Example predictions"]


class ParsedReport(HTMLParser):
    """A rendered report, with its tags, attributes and whitespace-normalized text."""

    def __init__(self, report: Report):
        super().__init__()
        self.start_tags, self._attributes, self._text_nodes = [], [], []
        self.html = render_report(report)
        self.feed(self.html)
        self.text = " ".join(" ".join(self._text_nodes).split())

    def handle_starttag(self, tag, attributes):
        self.start_tags.append(tag)
        self._attributes += attributes

    def handle_data(self, data):
        self._text_nodes.append(data)

    def get_attribute_values(self, attribute):
        return [value for name, value in self._attributes if name == attribute]


@pytest.fixture
def make_report(make_dataset):
    def make(suffix="", split="test") -> Report:
        """Build a study of four trials on four images. `suffix` is appended to every user-supplied name."""
        tasks = (
            Task(f"a{suffix}", (f"x{suffix}", f"y{suffix}")),
            Task(f"b{suffix}", (f"p{suffix}", f"q{suffix}")),
        )
        dataset: Dataset = make_dataset(
            tasks, [[0, 0], [1, 1], [1, -1], [2, 0]], split, stem=f"image{suffix}"
        )
        decoder = Decoder(
            tasks, (HierarchyEdge(0, 1, (0, 1)),), {task.name: {"temperature": 0.5} for task in tasks}
        )
        logits = np.array([[9, 0, 9, 0], [1, 0, 1, 0], [3, 0, 3, 0], [0.1, 0, 0, 0]])
        trial_specs = [
            ("complete", 4e-4, 0.5, 0.8),
            ("pruned", 1e-5, 0.9, 0.5),
            ("complete", 7e-4, 0.25, 1),
            ("failed", 1, 0.1, None),
        ]
        trials = [
            TrialSummary(
                number=number,
                state=state,
                params={
                    "lr": lr,
                    f"weight.a{suffix}": weight,
                    f"weight.b{suffix}": 1 - weight,
                    "variant": state + suffix,
                },
                score=score,
                task_scores={} if score is None else {task.name: score for task in tasks},
            )
            for number, (state, lr, weight, score) in enumerate(trial_specs)
        ]
        baseline = score_tasks(align_outputs(decoder, logits, dataset.targets), dataset.groups)
        return Report(
            title=f"title{suffix}",
            dataset=dataset,
            decoder=decoder,
            logits={split: logits},
            notes=[f"note{suffix}"],
            study=StudySummary(trials=trials, best_trial_number=2, baseline=baseline),
            history=[{"train_loss": 1, "val_loss": math.nan, f"val_accuracy/a{suffix}": 1}],
            best_epoch=1,
        )

    return make


@pytest.fixture
def report(make_report) -> Report:
    return make_report()


@pytest.fixture
def page(report: Report) -> ParsedReport:
    return ParsedReport(report)


@pytest.fixture(scope="module")
def stress_page(stress_report: Report) -> ParsedReport:
    return ParsedReport(
        replace(
            stress_report,
            created_at=datetime(2027, 3, 4, 5, 6, tzinfo=UTC),
            objective_metrics={"product": "balanced_accuracy"},
            importance={"price": 3.0},
        )
    )


def test_study_report_has_all_sections_in_order(page):
    sections = ["weight of a 0.25", "Scores on the test", "The best trials", "Score by learning rate"]
    sections += [
        "Score by variant",
        "best so far",
        "Loss of all tasks",
        *TASK_SECTIONS,
    ]
    offsets = [page.text.index(section) for section in sections]
    assert offsets == sorted(offsets)


def test_report_is_self_contained(page):
    assert not page.get_attribute_values("href")
    assert "url(" not in page.html
    assert [source[:23] for source in page.get_attribute_values("src")] == ["data:image/jpeg;base64,"] * 4


def test_report_prints_no_nan_inf_or_none(page):
    assert not re.search(r"\b(nan|inf|None)\b", re.sub(r"base64,[^\"]+", "", page.html))


def test_header_shows_timestamp_version_run_and_model(stress_report: Report, stress_page):
    timestamp = f"2027-03-04 at 05:06 UTC by mtl-core {VERSION}"
    for expected in timestamp, stress_report.run_id, stress_report.model_uri:
        assert expected in stress_page.text


def test_mixed_objective_lists_metric_of_each_task(stress_page, page):
    assert "balanced accuracy of product" in stress_page.text
    assert "mAP of tags, skill of price (importance 3)" in stress_page.text
    assert "image's F1" in stress_page.text
    assert "skill" not in page.text


def test_ensemble_report_attributes_curves_to_one_trial(stress_page):
    assert "the model is the ensemble" in stress_page.text
    assert "was kept" not in stress_page.text


def test_pareto_front_is_shown_only_for_significant_trade_offs(stress_page):
    assert re.findall(r"of (\w+), against (\w+)</figcaption>", stress_page.html) == [("price", "product")]


def test_two_loss_weights_share_one_chart(page):
    assert "Score by weight of a" in page.text
    assert "Score by weight of b" not in page.text


def test_confusion_matrix_labels_are_distinct(stress_page):
    matrices = re.findall(r'(?s)"Confusion matrix">(.*?)</svg>', stress_page.html)
    assert matrices
    for matrix in matrices:
        labels = re.findall(r'text-anchor="end">([^<]*)', matrix)
        assert len(set(labels)) == len(labels) > 1


def test_chart_titles_are_distinct(stress_page):
    titles = re.findall(r"<figcaption>(Loss of .*)</figcaption>", stress_page.html)
    assert len(set(titles)) == len(titles) == 6 + 5


def test_user_supplied_text_is_escaped(make_report, page):
    markup_page = ParsedReport(make_report(MARKUP))
    assert markup_page.start_tags == page.start_tags
    assert "<script" not in markup_page.html
    assert all(f"{prefix}{MARKUP}" in markup_page.text for prefix in ("title", "note", "weight of a", "x"))
    assert all(MARKUP in alt_text for alt_text in markup_page.get_attribute_values("alt"))


@pytest.mark.parametrize(
    ("best_trial_number", "gain", "expected"),
    [
        (2, Gain(0.02, (0.01, 0.03), False, 30, 10), "2.0 points higher"),
        (2, Gain(0.02, (-0.01, 0.05), True, 3, 1), "not statistically significant"),
        (2, Gain(-0.02, (-0.03, -0.01), False, 10, 30), "2.0 points lower"),
        (2, None, "No gain over trial 0"),
        (0, Gain(0, (-0.01, 0.01), True, 0, 0), "No trial scored higher"),
    ],
)
def test_first_heading_is_study_verdict(report: Report, best_trial_number, gain, expected):
    html = render_report(
        replace(report, study=replace(report.study, best_trial_number=best_trial_number, gain=gain))
    )
    assert expected in re.search("<h2>(.*)</h2>", html)[1]


def test_gain_is_credited_to_the_ensemble_when_trial_zero_is_best(stress_report: Report):
    baseline, ensemble = stress_report.study.stages
    best = replace(baseline, name="best trial (0)", step="search", gain=Gain(0, (-0.01, 0.01), True, 0, 0))
    study = replace(stress_report.study, best_trial_number=0, stages=[baseline, best, ensemble])
    assert "nothing from the search, +2.0 from the ensemble." in format_study_verdict(study)[1]
    assert [row[0] for row in build_stage_table(study.stages)[1:]] == ["trial 0", "ensemble"]
    assert build_stage_table([baseline, best]) is None


def test_mean_score_note_names_only_the_task_types_of_the_study():
    label, number = Task("a", ("x", "y")), Task("b", (), "number")
    assert describe_mean_score([label]) == ""
    assert ["skill" in (note := describe_mean_score([label, number])), "F1" in note] == [True, False]


def test_validation_only_and_synthetic_scores_carry_warnings(make_report, page):
    validation_report: Report = make_report(split="val")
    text = ParsedReport(replace(validation_report, synthetic=True)).text
    for warning in "no labelled test split", "synthetic", "fitted on these same images":
        assert warning in text
        assert warning not in page.text


def test_evaluation_report_omits_study_and_training_sections(report: Report):
    text = ParsedReport(replace(report, study=None, history=())).text
    assert all(section in text for section in TASK_SECTIONS)
    assert not any(word in text for word in ("search", "trial", "epoch"))


def test_recall_precision_and_confusions_match_hand_computed_values(page):
    assert "y 2 0.0% – new not in training 1 0.0% – x 1 100.0% 25.0%" in page.text
    assert "y predicted as x: 2 (100.0%)" in page.text


def test_gallery_lists_most_confident_errors_first(page):
    file_names = [alt_text.rpartition("/")[2] for alt_text in page.get_attribute_values("alt")]
    assert file_names == ["image2.png", "image1.png", "image3.png", "image0.png"]


def test_gallery_overlays_only_the_saliency_maps_that_the_source_returns(report: Report):
    requested_rows = []

    def compute_one_map(mispredictions):
        requested_rows.extend(row for row, _, _ in mispredictions)
        return [np.eye(4)]

    alt_texts = ParsedReport(replace(report, saliency_source=compute_one_map)).get_attribute_values("alt")
    assert requested_rows == [2, 1, 3]
    assert [index for index, text in enumerate(alt_texts) if not text.endswith(".png")] == [1]


@pytest.mark.parametrize("extension", [".png", ""])
def test_report_without_gallery_has_no_images_or_file_names(writable_shapes, extension):
    image_directory, table_path = writable_shapes.parent / "images", writable_shapes.with_name("Doe ward.csv")
    Image.new("RGB", (9, 9)).save(image_directory / "Doe, blank.png")
    shutil.copy(image_directory / "024.png", image_directory / "Doe, leaked.png")
    (image_directory / "Doe, broken.png").write_text("junk")
    extra_rows = [f'"images/Doe, {name}.png",warm,red,bar,train' for name in ("blank", "leaked", "broken")]
    table_path.write_text("\n".join([writable_shapes.read_text(), *extra_rows]).replace(".png", extension))
    dataset = load_dataset(DataSettings(data=table_path, skip_unreadable=True))
    decoder = Decoder(dataset.tasks)
    logits = {"test": np.zeros((dataset.get_split_sizes()["test"], sum(decoder.output_widths)))}
    report = Report(title="shapes", dataset=dataset, decoder=decoder, logits=logits)

    full_page, redacted_page = ParsedReport(report), ParsedReport(replace(report, include_gallery=False))

    for private_text in "Doe, blank", "Doe, leaked", "Doe, broken", "Doe ward", "images/0", "base64":
        assert private_text in full_page.html
        assert private_text not in redacted_page.html
    assert "Left out 1 unreadable image." in redacted_page.text


def test_report_handles_single_trial_and_unlabeled_task(report: Report):
    dataset = replace(report.dataset, cells=(report.dataset.cells[0], ("",) * 4))
    study = StudySummary(trials=report.study.trials[:1], best_trial_number=0)
    assert "b has no labels in this split" in ParsedReport(replace(report, dataset=dataset, study=study)).text


def test_report_of_1000_classes_is_small_and_shows_most_frequent_error(make_dataset):
    task = Task("a", tuple(f"label {index}" for index in range(1000)))
    dataset = make_dataset([task], np.arange(2000)[:, None] % 1000, "test")
    logits = np.random.default_rng(0).normal(size=(2000, 1000))
    logits[[999, 1999], 998] = 99
    report = Report(title="many", dataset=dataset, decoder=Decoder((task,)), logits={"test": logits})
    page = ParsedReport(report)
    assert "label 999 predicted as label 998: 2" in page.text
    assert "leaves out 926" in page.text
    assert len(page.html) < 500_000


def test_report_gives_group_count_beside_image_count(make_report):
    report = make_report()
    text = ParsedReport(replace(report, dataset=replace(report.dataset, groups=np.array([0, 0, 1, 1])))).text
    assert "4 test in 2 groups." in text
    assert "3 in 2 groups" in text
