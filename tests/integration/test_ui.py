import json
import re
import shlex
import shutil
from dataclasses import asdict

import mlflow
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

import mtl_core
from mtl_core.tracking.command_runs import start_command_run
from mtl_core.tracking.runs import sanitize_key

pytestmark = pytest.mark.slow

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
SCRIPT_LABEL = "<script>document.title='ran'</script>"
MARKUP_TASK = "*a* _b_ | <i> www.c.org"  # a task's name
TASKS = ["warmth", "colour", MARKUP_TASK]
COLUMNS = [
    "place",
    "role",
    "best_val_score",
    "lr",
    *(sanitize_key(f"weight.{task}") for task in TASKS),
]


@pytest.fixture
def page():
    chromium = shutil.which("chromium")
    assert chromium, "Install Chromium, and put it on the PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        page = browser.new_page(viewport={"width": 1600, "height": 1100})
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        expect.set_options(timeout=60_000)
        yield page
        browser.close()


@pytest.fixture
def studies(client, start_process, project, writable_shapes, tiny):
    """One through `mlflow run` and one without. Each task follows from the colour, so trials tie at 100%."""
    rows = pd.read_csv(writable_shapes).drop(columns="shape")
    rows[MARKUP_TASK] = rows.colour.map({"blue": SCRIPT_LABEL}).fillna("no")
    rows.to_csv(writable_shapes, index=False)
    options = tiny | {"data": writable_shapes, "epochs": 6, "lr": 3e-3, "name": "my (shapes)"}
    all_options = options | {"trials": 4, "json": "true"}
    parameters = [argument for key, value in all_options.items() for argument in ("-P", f"{key}={value}")]
    launched = start_process("mlflow", "run", project, "-e", "tune", "--env-manager", "local", *parameters)
    output, log = launched.communicate()
    assert launched.returncode == 0, log
    assert f"Run (ID '{json.loads(output)['run_id']}') succeeded" in log
    return json.loads(output), asdict(mtl_core.tune(trials=6, seed=1, **options))


def locate_cell(page, row, column):
    return page.locator(f".ag-row[row-index='{row}'] [col-id$='`{column}`']")


def test_printed_links_open_the_views_of_their_study(
    studies, client, list_children, start_server, find_free_port, page
):
    port, second = find_free_port(), studies[1]
    start_server(*shlex.split(second["links"]["ui_command"])[1:], port=port)

    def visit(link):
        """In one tab, so that whatever a page leaves behind would show on the next."""
        page.goto(link.replace(":5000", f":{port}"))

    for study in studies:
        trials = list_children(client, study["run_id"])
        ranked_trials = sorted(trials, key=lambda run: run.data.metrics["place"])
        top = max(run.data.metrics["best_val_score"] for run in trials)
        tied = [run.info.run_id for run in trials if run.data.metrics["best_val_score"] == top]
        assert study["best"]["run_id"] in tied[:-1], "The UI's own order, newest first, must be wrong here."

        visit(study["links"]["trials"])
        expect(page.get_by_text(f"{len(trials)} matching runs")).to_be_visible()
        for row, run in enumerate(ranked_trials):
            link = locate_cell(page, row, "Run Name").get_by_role("link")
            expect(link).to_have_attribute("href", re.compile(run.info.run_id))
            assert ("pruned" in link.inner_text()) == (run.data.tags["state"] == "pruned")
        expect(locate_cell(page, 0, "Run Name")).to_contain_text(f"trial {study['best']['number']:02}")
        expect(locate_cell(page, 0, "role")).to_contain_text("winner")
        for column in COLUMNS:
            expect(page.locator(f".ag-header-cell[col-id$='`{column}`']")).to_be_in_viewport()
        assert float(locate_cell(page, 0, "lr").inner_text()) == study["best"]["params"]["lr"]

    visit(second["links"]["compare"])
    expect(page.get_by_text(f"{second['trials']['complete']} matching runs")).to_be_visible()
    for axis in COLUMNS[2:]:
        expect(page.locator(".parcoords").get_by_text(axis, exact=True).first).to_be_attached()
    page.get_by_text("By epoch").scroll_into_view_if_needed()
    chart = page.locator(".js-plotly-plot:has(.scatterlayer .trace)").first
    lines = chart.evaluate("chart => chart.data.map(line => [line.uuid, line.x?.length])")
    complete = {run.info.run_id: run for run in ranked_trials if run.data.tags["state"] == "complete"}
    assert {run_id: epochs for run_id, epochs in lines if run_id} == dict.fromkeys(complete, 6)

    page.get_by_role("navigation").get_by_role("link", name="Runs", exact=True).click()
    for name in ("v1", "v2"):
        expect(page.get_by_text(re.compile(rf"^{name}: [\d.]+% \(tune my \(shapes\)\)$"))).to_be_visible()

    visit(second["links"]["run"])
    description = page.get_by_text(f"Trial {second['best']['number']} is the best")
    expect(description).to_contain_text(f"learning rate {second['best']['params']['lr']:.3g}")
    expect(description).to_contain_text(f"weight of {MARKUP_TASK} ")
    expect(page.get_by_role("cell", name=MARKUP_TASK, exact=True)).to_be_attached()
    visit(f"http://127.0.0.1:5000/{page.get_by_role('link', name='Version 2').get_attribute('href')}")
    expect(page.get_by_role("link", name=re.compile(r"ensemble of \d of 6 trials"))).to_be_visible()

    curves = second["links"]["report"].replace(second["run_id"], second["best"]["run_id"])
    visit(curves.replace("report.html", "curves.png"))
    expect(page.locator("img[src^='data:image'], img[src^='blob:']").first).to_be_visible()

    page.goto("about:blank")
    visit(second["links"]["report"])
    report = page.frame_locator("iframe").first
    expect(report.get_by_text("Gain by stage").first).to_be_visible()
    expect(report.locator("h3:has-text('The best trials') + * td:first-child")).to_have_text(
        [re.compile(rf"^\D*{run.data.tags['trial']}\b") for run in complete.values()]
    )
    expect(report.locator("body")).to_contain_text(SCRIPT_LABEL)
    expect(report.locator("script")).to_have_count(0)


def test_model_experiment_on_server_links_to_run_in_default(server, monkeypatch):
    client = mlflow.MlflowClient()
    launched = client.create_run("0", tags={"mlflow.project.entryPoint": "tune"}).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", launched)
    assert start_command_run("tune", None, "shapes").id == launched
    (link,) = client.search_runs([client.get_experiment_by_name("shapes").experiment_id])
    assert (link.info.run_name, link.info.status) == ("link to tune shapes", "FINISHED")
    assert f"(#/experiments/0/runs/{launched}?" in link.data.tags["mlflow.note.content"]
