"""Measure the faithfulness of saliency maps: the drop in confidence when their top 20% is occluded.

    python experiments/faithfulness.py models:/coffee/1 models:/grocery/1

Each model comes from `mtl train` or `mtl tune`, and its data must not have moved. Only multiclass tasks are
measured. As a control, the mask is shifted at random, wrapping around the edges so that it keeps its area.
"""

from contextlib import closing

import click
import numpy as np
from measurement import print_table

from mtl_core.artifacts.settings import read_settings
from mtl_core.attribution.occlusion import COARSE_GRID_SIZE, compute_occlusion_saliency
from mtl_core.attribution.saliency import Misprediction, apply_occlusion, compute_salient_mask
from mtl_core.ensemble.builder import ENSEMBLE_RUN_TYPE, load_ensemble
from mtl_core.ensemble.refit import refit_ensemble, refit_run
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.fit import TrainedRun
from mtl_core.experiment.plan import create_plan
from mtl_core.experiment.workers import open_worker_pool
from mtl_core.exporters.saliency import create_saliency_source
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.postprocessing.multiclass import compute_probabilities
from mtl_core.inference.session import OnnxSession
from mtl_core.settings.commands import TrainSettings
from mtl_core.tracking.command_runs import RUN_TYPE_TAG
from mtl_core.tracking.models import load_model
from mtl_core.tracking.runs import Run
from mtl_core.tracking.verbosity import silence_mlflow

METHODS = ("explain", "report", "coarse")
BOOTSTRAP_RESAMPLES = 2000


@click.command(help=__doc__)
@click.argument("model_uris", nargs=-1, required=True)
@click.option("--split", default="test", show_default=True)
@click.option("--images", "image_count", default=30, show_default=True)
@click.option("--moves", "shift_count", default=3, show_default=True, help="Random moves of each mask.")
@click.option("--method", "methods", multiple=True, default=METHODS, type=click.Choice(METHODS))
@silence_mlflow()
def main(model_uris, split, image_count, shift_count, methods):
    rows = [row for uri in model_uris for row in measure_model(uri, split, image_count, shift_count, methods)]
    print_table(["", "Map", "Hottest", "Moved", "Ratio (90% interval)", "Images at twice or more"], rows)


def measure_model(model_uri, split, image_count, shift_count, methods):
    """Yield a table row for each method and multiclass task."""
    model = load_model(model_uri)
    run = Run.open(model.run_id)
    session = OnnxSession(model.graph_file)
    decoder = model.decoder
    plan, backbone = create_plan(read_settings(run, TrainSettings), run.get_study_run())
    row_indices = (
        np.random.default_rng(0).permutation(plan.dataset.get_split_rows(split))[:image_count].tolist()
    )
    with closing(ExperimentContext(plan, backbone)) as context:
        images = [
            context.features.views[row_index].load_pixels(plan.config.trunk.image_size)
            for row_index in row_indices
        ]
        report_saliency = build_report_saliency(context, run, session, decoder)
        for method in methods:
            if method == "report":
                maps_by_image = compute_report_maps(report_saliency, session, decoder, row_indices, images)
            else:
                steps = [COARSE_GRID_SIZE] if method == "coarse" else []
                maps_by_image = [
                    compute_occlusion_saliency(session, decoder, pixels, *steps) for pixels in images
                ]
            for task_index, task in enumerate(decoder.tasks):
                if task.type_name != "label":
                    continue
                drops = [
                    measure_confidence_drops(
                        session, decoder, task_index, pixels, maps[task_index], shift_count, seed
                    )
                    for seed, (pixels, maps) in enumerate(zip(images, maps_by_image, strict=True))
                ]
                yield [f"{plan.name}: {task.name}", method, *format_drops(np.array(drops))]


def build_report_saliency(context: ExperimentContext, run: Run, session: OnnxSession, decoder: Decoder):
    """Return the function that computes the saliency maps of a run's report."""
    with open_worker_pool(context, run.id) as pool:
        if run.tags.get(RUN_TYPE_TAG) == ENSEMBLE_RUN_TYPE:
            fitted = refit_ensemble(pool, load_ensemble(context, run))
        else:
            fitted = refit_run(pool, TrainedRun.load(context, run))
    networks = [member.build_network(context).cpu() for member in fitted.members]
    return create_saliency_source(context, fitted, networks, session, decoder)


def compute_report_maps(report_saliency, session: OnnxSession, decoder: Decoder, row_indices, images):
    """Return the report's saliency maps, indexed by image and then by task."""
    logits_by_image = [session.run(pixels[None])[0][0] for pixels in images]
    task_indices = range(len(decoder.tasks))
    return [
        [report_saliency([Misprediction(row_index, task_index, logits)])[0] for task_index in task_indices]
        for row_index, logits in zip(row_indices, logits_by_image, strict=True)
    ]


def measure_confidence_drops(
    session: OnnxSession, decoder: Decoder, task_index, pixels, saliency_map, shift_count, seed
):
    """Return the predicted class's drop in probability under the mask, and its mean over the shifts."""
    salient_mask = compute_salient_mask(saliency_map, *pixels.shape[:2])
    shifts = np.random.default_rng(seed).integers(salient_mask.shape, size=(shift_count, 2))
    masks = [
        np.zeros_like(salient_mask),
        salient_mask,
        *(np.roll(salient_mask, shift, (0, 1)) for shift in shifts),
    ]
    outputs = session.map(lambda mask: [apply_occlusion(pixels, mask)[None]], masks)
    logits = np.concatenate([output[0] for output in outputs])
    calibration = decoder.calibrations[decoder.tasks[task_index].name]
    probabilities = compute_probabilities(decoder.split_logits(logits)[task_index], calibration)
    drops = probabilities[0].max() - probabilities[:, probabilities[0].argmax()]
    return drops[1], drops[2:].mean()


def format_drops(drops):
    """Format (images, 2) salient and shifted drops as their means, and their ratio with its interval."""
    salient_mean, shifted_mean = drops.mean(axis=0)
    resamples = np.random.default_rng(0).integers(len(drops), size=(BOOTSTRAP_RESAMPLES, len(drops)))
    resampled_means = drops[resamples].mean(axis=1)
    low, high = np.quantile(resampled_means[:, 0] / resampled_means[:, 1].clip(1e-9), [0.05, 0.95])
    doubled_count = np.sum((drops[:, 0] > 0) & (drops[:, 0] >= 2 * drops[:, 1]))
    return [
        f"{100 * salient_mean:.1f}",
        f"{100 * shifted_mean:.1f}",
        f"{salient_mean / shifted_mean:.1f} ({low:.1f} to {high:.1f})",
        f"{doubled_count} of {len(drops)}",
    ]


if __name__ == "__main__":
    main()
