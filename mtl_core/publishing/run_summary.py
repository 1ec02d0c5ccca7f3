"""A finished run's summary in the MLflow UI: its metrics, its name and its Markdown description."""

import re
from collections.abc import Mapping, Sequence

from mtl_core.publishing.results import ModelResult
from mtl_core.reports.effects import EFFECTS_CAPTION, describe_settings
from mtl_core.reports.tables import build_score_tables, describe_missing_intervals
from mtl_core.runtime.formatting import format_parameter_name, format_parameter_value, format_percent
from mtl_core.statistics.effects import SettingEffects
from mtl_core.tracking import ui_links
from mtl_core.tracking.command_runs import DESCRIPTION_TAG, RUN_NAME_TAG, RUN_TYPE_TAG
from mtl_core.tracking.runs import Run

_MAX_DESCRIPTION_LENGTH = 6000  # that of a tag
_CELL_PADDING = "&emsp;"  # The UI gives a Markdown table's cells none.
# Punctuation, and any underscore that isn't between two alphanumeric characters.
_MARKUP_PATTERN = re.compile(r"[^\w ]|(?<![^\W_])_|_(?![^\W_])")


def format_run_label(run: Run, result: ModelResult) -> str:
    """Return what identifies a run among those of its model: the version, or else a prefix of the run ID."""
    return f"v{result.version}" if result.version else run.id[:6]


def build_result_tags(
    run: Run,
    result: ModelResult,
    score: float,
    headline: str,
    params: Mapping[str, object],
    findings: Sequence[str] = (),
    extra_urls: Mapping[str, str | None] = {},
    effects: Sequence[SettingEffects] = (),
) -> dict[str, str]:
    """Build the tags that hold a run's description and, unless the user has renamed the run, its name.

    The UI shows only a description's first lines, so the score, the links and the parameters come first.
    """
    split = "test" if result.test else "validation"
    urls = {"Report": ui_links.get_report_route(run), **_get_model_urls(run, result), **extra_urls}
    formatted_params = ", ".join(
        f"{_escape_markdown(format_parameter_name(name))} {format_parameter_value(value)}"
        for name, value in params.items()
    )
    paragraphs = [
        f"**Mean {split} score {format_percent(score)}.** {_format_links(urls)}",
        " ".join([f"{headline} with {formatted_params}.", *findings]),
        f"    {result.model_uri}",
        *_format_score_tables(result),
        *_format_effects(effects),
    ]
    description = "\n\n".join(paragraphs)
    if len(description) > _MAX_DESCRIPTION_LENGTH:  # Drop whole lines, since half of one could mislead.
        description = description[:_MAX_DESCRIPTION_LENGTH].rpartition("\n")[0]
    tags = {DESCRIPTION_TAG: description}

    current_name, default_name = run.tags.get(RUN_NAME_TAG, ""), f"{run.tags[RUN_TYPE_TAG]} {result.name}"
    if current_name == default_name or current_name.endswith(f" ({default_name})"):
        # The score precedes the default name, since the runs table truncates names.
        split_suffix = "" if result.test else " val"
        tags[RUN_NAME_TAG] = (
            f"{format_run_label(run, result)}: {format_percent(score)}{split_suffix} ({default_name})"
        )
    return tags


def build_source_run_tags(study_run: Run, result: ModelResult) -> dict[str, str]:
    """Build the description of the child run that holds a study's model, which the registry links to."""
    urls = {"Study": ui_links.get_run_route(study_run), "Report": ui_links.get_report_route(study_run)}
    first_paragraph = (
        f"**The model of its study.** {_format_links(urls | _get_model_urls(study_run, result))}"
    )
    return {DESCRIPTION_TAG: "\n\n".join([first_paragraph, *_format_score_tables(result)])}


def _get_model_urls(run: Run, result: ModelResult) -> dict[str, str]:
    if result.version is None:
        return {"Model": ui_links.get_logged_model_route(run, result.model_uri)}
    return {
        "Model": ui_links.get_model_route(result.name),
        f"Version {result.version}": ui_links.get_model_route(result.name, result.version),
    }


def _format_links(urls: Mapping[str, str | None]) -> str:
    return " · ".join(f"[{text}]({url})" for text, url in urls.items() if url)


def _format_caption(has_test_scores: bool, is_synthetic: bool) -> str:
    if has_test_scores:
        caption = "Scores on the test split."
    else:
        caption = "With no test split, these scores come from the split that selected the model."
    return f"{caption} The data is a synthetic demo set." if is_synthetic else caption


def _format_score_tables(result: ModelResult) -> list[str]:
    """Return a caption and Markdown tables. Tables wrap, whereas a code block would overflow a run's page."""
    paragraphs = [_format_caption(bool(result.test), result.synthetic)]
    for header, *rows in build_score_tables(result.test or result.val):
        escaped_rows = ([_escape_markdown(task_name), *cells] for task_name, *cells in rows)
        table = [[cell + _CELL_PADDING for cell in row] for row in (header, *escaped_rows)]
        table.insert(1, [":--"] * len(header))
        paragraphs.append("\n".join(f"| {' | '.join(row)} |" for row in table))
    return [*paragraphs, *map(_escape_markdown, describe_missing_intervals(result.test or result.val))]


def _format_effects(effects: Sequence[SettingEffects]) -> list[str]:
    items = [
        f"- **{_escape_markdown(name)}**: {_escape_markdown('; '.join(findings))}"
        for name, findings in describe_settings(effects)
    ]
    return (
        [f"**Effect of each setting** on validation data ({EFFECTS_CAPTION}):", "\n".join(items)]
        if items
        else []
    )


def _escape_markdown(text: str) -> str:
    """Escape with HTML entities, since backslashes don't prevent autolinks and emoji."""
    return _MARKUP_PATTERN.sub(lambda match: f"&#{ord(match[0])};", text)
