"""A study's effects as sentences and as a table, for the terminal, the study's page and the report."""

import math
from collections.abc import Sequence
from itertools import permutations

from mtl_core.reports.tables import Table
from mtl_core.runtime.formatting import format_parameter_name, format_parameter_value
from mtl_core.statistics.effects import METRICS, Effect, Metric, SettingEffects
from mtl_core.statistics.factors import WEIGHT_PREFIX

EFFECTS_CAPTION = "95% intervals, corrected for multiple comparisons"

_MAX_SETTINGS = 10
_MAX_FINDINGS: dict[Metric, int] = {"score": 3, "loss": 1}
_MAX_TRADE_OFFS = 6
_TEXT_BY_STATUS = {
    "not varied": "not varied in these trials",
    "confounded": "varied only together with other settings",
    "too few trials": "too few complete trials to estimate an effect",
}


def describe_settings(settings: Sequence[SettingEffects]) -> list[tuple[str, list[str]]]:
    """Return the names of the leading settings, each with its findings."""
    shown = _drop_mirrored_weight(settings)
    findings = [(format_parameter_name(item.setting), _list_findings(item)) for item in shown[:_MAX_SETTINGS]]
    if remaining := shown[_MAX_SETTINGS:]:
        significant_count = sum(setting.status == "significant" for setting in remaining)
        findings.append((f"{len(remaining)} more", [f"{significant_count} with a significant effect"]))
    return findings


def build_finding_table(settings: Sequence[SettingEffects]) -> Table:
    """Build a row for each finding, without a header. A setting is named on its first row."""
    return [
        ["" if index else name, finding]
        for name, findings in describe_settings(settings)
        for index, finding in enumerate(findings)
    ]


def build_effect_table(settings: Sequence[SettingEffects], metric: Metric) -> Table | None:
    """Build a row for each effect of the leading settings on `metric`. Return None if there is none."""
    rows = [
        [
            format_parameter_name(setting.setting),
            format_outcome(effect),
            _format_range(effect),
            _format_change(effect.change, metric),
            _format_interval(effect),
            "yes" if effect.is_significant else "no",
        ]
        for setting in _drop_mirrored_weight(settings)[:_MAX_SETTINGS]
        for effect in setting.select_effects(metric)
    ]
    change_heading = "change in points" if metric == "score" else "change"
    header = ["setting", "outcome", "compared values", change_heading, "95% interval", "significant"]
    return [header, *rows] if rows else None


def find_trade_offs(settings: Sequence[SettingEffects]) -> list[tuple[str, Effect, Effect]]:
    """Return each setting whose best value for one score is, significantly, the worst for another's."""
    trade_offs = []
    for setting in _drop_mirrored_weight(settings):
        effects = [
            effect
            for effect in setting.select_effects("score")
            if effect.is_significant and effect.scope != "all tasks"
        ]
        conflicts = (
            (setting.setting, first, second)
            for first, second in permutations(effects, 2)
            if _sort_values(first)[1] == _sort_values(second)[0]
        )
        if conflict := next(conflicts, None):
            trade_offs.append(conflict)
    return trade_offs[:_MAX_TRADE_OFFS]


def describe_trade_offs(settings: Sequence[SettingEffects]) -> list[str]:
    """Return a sentence for each trade-off, or one that says what the trials can show."""
    if sentences := [
        f"With {format_parameter_name(name)} at {format_parameter_value(_sort_values(gain)[1])}, the "
        f"{format_outcome(gain)} is {100 * abs(gain.change):.1f} points higher than at "
        f"{format_parameter_value(_sort_values(gain)[0])}, and the {format_outcome(cost)} is "
        f"{100 * abs(cost.change):.1f} points lower than at {format_parameter_value(_sort_values(cost)[1])}."
        for name, gain, cost in find_trade_offs(settings)
    ]:
        return sentences
    weights = [setting for setting in settings if setting.setting.startswith(WEIGHT_PREFIX)]
    if any(weight.effects for weight in weights):
        return ["No setting significantly raised one task's score while it lowered another's."]
    return [f"Loss weights: {_TEXT_BY_STATUS[weights[0].status]}."] if weights else []


def format_outcome(effect: Effect, task_name: str | None = None) -> str:
    """Name what `effect` changes, as in "accuracy of species". `task_name` replaces its task's name."""
    if effect.scope == "task":
        return f"{effect.metric_name} of {task_name or effect.task}"
    return f"mean {effect.metric}" + (" of the other tasks" if effect.scope == "other tasks" else "")


def _list_findings(setting: SettingEffects) -> list[str]:
    if not setting.effects:
        return [_TEXT_BY_STATUS[setting.status]]
    findings = []
    for metric in METRICS:
        effects = setting.select_effects(metric)
        significant = [effect for effect in effects if effect.is_significant]
        findings += [
            f"from {_format_range(effect)}: {format_outcome(effect)} {_format_change(effect.change, metric)}"
            f"{' points' if metric == 'score' else ''} ({_format_interval(effect)})"
            for effect in sorted(significant, key=lambda effect: -abs(effect.change))[: _MAX_FINDINGS[metric]]
        ] or [_format_bound(max(effect.bound for effect in effects), metric)]
    return findings


def _format_bound(bound: float, metric: Metric) -> str:
    """Round up, so that the statement stays true."""
    if metric == "loss":
        return f"no effect larger than {math.ceil(1000 * bound) / 1000:.3f} on a loss"
    if bound >= 1:
        return "too little data to bound the effect on a score"
    return f"no effect larger than {math.ceil(1000 * bound) / 10:.1f} points on a score"


def _format_change(change: float, metric: Metric) -> str:
    return (f"{100 * change:+z.1f}" if metric == "score" else f"{change:+z.3f}").replace("-", "−")


def _format_interval(effect: Effect) -> str:
    return " to ".join(_format_change(bound, effect.metric) for bound in effect.interval)


def _format_range(effect: Effect) -> str:
    return f"{format_parameter_value(effect.start)} to {format_parameter_value(effect.end)}"


def _sort_values(effect: Effect) -> tuple[object, object]:
    """Return the compared value with the lower outcome, and then the one with the higher."""
    return (effect.start, effect.end) if effect.change > 0 else (effect.end, effect.start)


def _drop_mirrored_weight(settings: Sequence[SettingEffects]) -> list[SettingEffects]:
    """Two loss weights sum to 1, so keep only the one that changes its own task's score more."""

    def get_task_change(weight: SettingEffects) -> float:
        task = weight.setting.removeprefix(WEIGHT_PREFIX)
        return sum(abs(effect.change) for effect in weight.select_effects("score") if effect.task == task)

    weights = [setting for setting in settings if setting.setting.startswith(WEIGHT_PREFIX)]
    mirrored = min(reversed(weights), key=get_task_change) if len(weights) == 2 else None
    return [setting for setting in settings if setting is not mirrored]
