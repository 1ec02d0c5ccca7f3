from dataclasses import replace

import pytest

from mtl_core.reports.schema import Report
from mtl_core.reports.study import build_study_section


def test_leaderboard_follows_rank_and_marks_best_trial_and_ensemble_members(stress_report: Report):
    study = stress_report.study
    ranks = {number: rank for rank, number in enumerate([7, 3, 1, 2, 4, 5, 6, 8, 9, 10, 11, 0], 1)}
    tied_trials = [replace(trial, score=0.9, rank=ranks[trial.number]) for trial in study.trials[:12]]
    members = [replace(study.members[0], trial=number) for number in (7, 11)]

    section = build_study_section(
        stress_report,
        replace(study, trials=tied_trials, best_trial_number=7, members=members, measurements=None),
    )

    row_names = [row[0] for row in section.leaderboard[1:]]
    assert row_names[:3] == ["7, best, in the ensemble", "3", "1"]
    assert row_names[-2:] == ["11, in the ensemble", "0"]
    assert section.best_row_number == 1


def test_leaderboard_columns_have_one_precision(stress_report: Report):
    header, *rows = build_study_section(stress_report, stress_report.study).leaderboard
    for heading in "learning rate", "loss weights":
        assert len({len(row[header.index(heading)]) for row in rows}) == 1


def test_pareto_optimal_trial_is_listed_at_any_rank(stress_report: Report):
    last = max(
        (trial for trial in stress_report.study.trials if trial.is_complete), key=lambda trial: trial.rank
    )
    trials = [replace(trial, is_pareto_optimal=trial is last) for trial in stress_report.study.trials]
    section = build_study_section(stress_report, replace(stress_report.study, trials=trials))
    assert (section.pareto_numbers, len(section.pareto_charts)) == ([last.number], 6)
    assert section.leaderboard[-1][0] == f"{last.number}, Pareto-optimal"


def test_findings_give_size_interval_or_reason_for_each_setting(make_sweep):
    report = make_sweep(slopes=(0.1, 0))
    findings = dict(build_study_section(report, report.study).findings)
    assert list(findings) == ["weight of a", "learning rate"]
    assert findings["weight of a"][0] == "from 0.1 to 0.9: accuracy of a +8.0 points (+7.4 to +8.6)"
    assert findings["learning rate"] == ["not varied in these trials"]


def test_finding_without_an_effect_gives_its_bound(make_sweep):
    report = make_sweep(slopes=(0, 0))
    section = build_study_section(report, report.study)
    assert section.findings[0][1][0] == "no effect larger than 0.6 points on a score"
    assert section.pareto_charts == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "accuracy of a is 8.0 points higher than at 0.1, and the accuracy of b is 8.0 points lower"),
        ({"slopes": (0.1, 0.1)}, "No setting significantly"),
        ({"weights": [0.5] * 5}, "not varied in these trials"),
    ],
)
def test_trade_off_needs_opposite_effects_of_a_varied_setting(make_sweep, options, expected):
    report = make_sweep(**options)
    (sentence,) = build_study_section(report, report.study).trade_off_sentences
    assert expected in sentence


def test_ablation_gives_mean_and_interval_over_seeds(make_sweep):
    report = make_sweep(slopes=(0.1, 0))
    section = build_study_section(report, report.study)
    assert section.ablation_table[1] == [
        "0.90", "0.10", "3", "82.0% (79.5 to 84.5)", "84.0% (81.5 to 86.5)", "80.0% (77.5 to 82.5)"
    ]  # fmt: skip
    assert [chart.x_label for chart in section.ablation_charts] == ["weight of a", "weight of b"]
    (series,) = section.ablation_charts[0].series
    assert [y for _, y, _ in series.points] == pytest.approx([0.76, 0.78, 0.8, 0.82, 0.84])


def test_effect_chart_removes_the_difference_between_seeds(make_sweep):
    report = make_sweep()
    chart = build_study_section(report, report.study).effect_charts[0]
    points = {(round(x, 6), round(y, 6)) for series in chart.series for x, y, _ in series.points}
    assert points == {(0.1, 0.76), (0.3, 0.78), (0.5, 0.8), (0.7, 0.82), (0.9, 0.84)}
