"""The report, verdict and gain table of `mtl compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mtl_core.attribution.saliency import encode_jpeg_base64
from mtl_core.data.image_ref import ImageRef
from mtl_core.inference.intensity import IntensityMapping
from mtl_core.reports.changed_predictions import Change
from mtl_core.reports.drawing import load_square_thumbnails
from mtl_core.reports.tables import Table, build_score_tables
from mtl_core.reports.templating import render_template
from mtl_core.runtime.formatting import format_list, format_percent, format_percentage_points, truncate_middle
from mtl_core.tasks import Scores
from mtl_core.tasks.comparison import Paired, PairedComparison

_MAX_CHANGES_PER_SECTION = 18
_THUMBNAIL_SIZE = 200
_MAX_CAPTION_LENGTH = 26
_HEADING_BY_BETTER_MODEL = {
    "first": "Worse in the second",
    "second": "Better in the second",
    None: "Wrong in both",
}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    models: Sequence[str]
    pairing: PairedComparison
    scores: Sequence[Scores]
    changes: Sequence[Change]
    notes: Sequence[str]
    images_by_path: Mapping[str, ImageRef]  # If empty, the report has no images and no file names.
    intensity: IntensityMapping


def format_comparison_verdict(pairing: PairedComparison) -> str:
    """State which model is significantly better, on average and, if there are several, for each task."""
    mean_gain = pairing.mean.gain
    if mean_gain.within_noise:
        sentences = ["The difference is within noise."]
    else:
        sentences = [f"The {'second' if mean_gain.value > 0 else 'first'} model is better, beyond noise."]
    if len(pairing.tasks) > 1:
        significant_gains = {
            task: paired.gain.value for task, paired in pairing.tasks.items() if not paired.gain.within_noise
        }
        for direction, sign in ("better", 1), ("worse", -1):
            if tasks := [task for task, gain in significant_gains.items() if sign * gain > 0]:
                sentences.append(f"The second is clearly {direction} at {format_list(tasks)}.")
    return " ".join(sentences)


def build_gain_table(mean: Paired, tasks: Mapping[str, Paired]) -> Table:
    """Build a row for each task and, if there are several, one for their mean."""
    rows = list(tasks.items())
    if len(tasks) > 1:
        rows.append(("mean of the tasks" if "mean" in tasks else "mean", mean))
    table = [["task", "first", "second", "gain", "paired 95% interval", "better", "worse"]]
    for name, paired in rows:
        gain = paired.gain
        scores = [
            format_percent(paired.first),
            format_percent(paired.second),
            format_percentage_points(gain.value),
        ]
        interval = " to ".join(map(format_percentage_points, gain.interval))
        table.append([name, *scores, interval, f"{gain.better:,}", f"{gain.worse:,}"])
    return table


def render_comparison(comparison: Comparison) -> str:
    """Render the comparison as a self-contained HTML page."""
    pairing = comparison.pairing
    changes_by_heading = {
        heading: [change for change in comparison.changes if change.better == better_model]
        for better_model, heading in _HEADING_BY_BETTER_MODEL.items()
    }
    visible_paths = {
        change.path
        for changes in changes_by_heading.values()
        for change in changes[:_MAX_CHANGES_PER_SECTION]
    }
    return render_template(
        "comparison.html",
        model_uris=comparison.models,
        image_count=pairing.image_count,
        verdict_text=format_comparison_verdict(pairing),
        gains=build_gain_table(pairing.mean, pairing.tasks),
        notes=comparison.notes,
        tables_by_model=zip(comparison.models, map(build_score_tables, comparison.scores), strict=True),
        change_count=len(comparison.changes),
        changes_by_heading=changes_by_heading,
        max_changes_per_section=_MAX_CHANGES_PER_SECTION,
        thumbnails=_encode_thumbnails(comparison, visible_paths),
    )


def _encode_thumbnails(comparison: Comparison, paths: set[str]) -> dict[str, tuple[str, str]]:
    """Return a caption and a base64 JPEG for each of `paths` that the report may show."""
    images = [image for path, image in comparison.images_by_path.items() if path in paths]
    thumbnails = load_square_thumbnails(images, _THUMBNAIL_SIZE, comparison.intensity)
    return {
        image.name: (truncate_middle(image.short_name, _MAX_CAPTION_LENGTH), encode_jpeg_base64(thumbnail))
        for image, thumbnail in zip(images, thumbnails, strict=True)
    }
