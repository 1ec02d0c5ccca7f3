"""The plan of a study, with its backbone selection: run for a new study, and read back for a resumed one."""

import json
import math
import time
from contextlib import closing
from dataclasses import replace

from mtl_core.errors import MtlError
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.plan import Plan, create_plan, create_plan_for_data, load_run_data
from mtl_core.models.backbones import Backbone, WeightsUnavailableError
from mtl_core.reports.backbone_selection import BackboneSelection
from mtl_core.runtime import progress
from mtl_core.settings.commands import TuneSettings
from mtl_core.settings.loading import replace_settings
from mtl_core.tracking import registry
from mtl_core.tracking.command_runs import RUN_NAME_TAG, RUN_TYPE_TAG
from mtl_core.tracking.runs import Run
from mtl_core.tuning.backbones.candidates import SelectionRequest
from mtl_core.tuning.backbones.selection import BackboneSelector
from mtl_core.tuning.backbones.trunk import CandidateTrunk
from mtl_core.tuning.search_space import SearchSpace

_SELECTION_FILE, _REQUEST_TAG = "backbone_selection.json", "mtl.backbone_request"
_PROBE_RUN_TYPE = "probe"
_TIMEOUT_FRACTION = 0.5  # for the probes and the winner's additional extraction; the search has the rest


class BackboneStage:
    """Creates a study's plan. Unless the settings ask for a selection, it is `create_plan`'s."""

    def __init__(self, settings: TuneSettings) -> None:
        self.selection: BackboneSelection | None = None
        self._settings, self._request = settings, SelectionRequest.from_settings(settings)

    def create_plan(self, data_run: Run | None) -> tuple[Plan, Backbone]:
        """Return the plan and its backbone. `data_run` is the study that is being resumed."""
        request = self._request
        if data_run is None:
            return self._select_plan(request) if request else create_plan(self._settings)
        stored_key = data_run.tags.get(_REQUEST_TAG)
        if request and request.key != stored_key:
            raise MtlError(
                f"The backbone selection of run {data_run.id} was {stored_key or 'off'}, and is now "
                f"{request.key}. Omit --preset and the search of backbone, or start a new run."
            )
        if stored_key:
            self.selection = BackboneSelection.from_dict(json.loads(data_run.read_artifact(_SELECTION_FILE)))
        return create_plan(request.settings if request else self._settings, data_run)

    def log_selection(self, study_run: Run) -> None:
        """Store the selection with the study, and log each probe as a child run, unless that is done."""
        if self.selection is None:
            return
        if self._request and _REQUEST_TAG not in study_run.tags:
            study_run.write_artifact(_SELECTION_FILE, json.dumps(self.selection.to_dict()))
            params = {"preset": self._settings.preset} if self._settings.preset else {}
            study_run.log(params=params, tags={_REQUEST_TAG: self._request.key})
        logged_names = {
            child.tags.get(RUN_NAME_TAG) for child in study_run.list_children() if child.status == "FINISHED"
        }
        for candidate in self.selection.candidates:
            if (name := f"probe {candidate.label}") in logged_names:
                continue
            metrics = {
                "probe_score": candidate.score,
                "probe_rows": candidate.rows,
                "trunk_gflops": candidate.flops / 1e9,
                "trunk_megabytes": candidate.trunk_bytes / 1e6,
                "trunk_latency_ms": 1000 * candidate.latency_seconds,
            }
            if gain := candidate.gain:
                low, high = gain.interval
                metrics |= {"probe_gain": gain.value, "probe_gain_low": low, "probe_gain_high": high}
            run = study_run.start_child(name, {RUN_TYPE_TAG: _PROBE_RUN_TYPE})
            with run.terminate_on_exit():
                run.log(
                    params={"backbone": candidate.backbone, "image_size": candidate.image_size},
                    metrics=metrics,
                    tags={"selected": str(candidate.label == self.selection.label).lower()},
                )

    def _select_plan(self, request: SelectionRequest) -> tuple[Plan, Backbone]:
        data, timeout = load_run_data(request.settings), request.settings.timeout or math.inf
        start_time = time.monotonic()
        trunks, errors = {}, {}
        for name in request.backbones:
            try:
                trunk = _create_trunk(*create_plan_for_data(request.get_backbone_settings(name), data))
                trunks[trunk.label] = trunk  # Two names may mean one backbone.
            except WeightsUnavailableError as error:
                errors[name] = error
        if not trunks:
            raise errors[request.backbones[0]]
        first, *others = sorted(trunks.values(), key=lambda trunk: trunk.flops)
        if first.plan.settings.register:
            registry.validate_model_name(first.plan.name, data.dataset.tasks, first.plan.is_synthetic)

        selector = BackboneSelector(first, start_time + _TIMEOUT_FRACTION * timeout)
        for name in errors:
            selector.skip_candidate(name, "its weights can't be downloaded")
        for trunk in others:
            selector.try_candidate(trunk)
        for image_size in request.list_image_sizes(data.dataset, selector.rows):
            settings = replace_settings(selector.winner.plan.settings, image_size=image_size)
            try:
                trunk = _create_trunk(*create_plan_for_data(settings, data))
            except MtlError as error:
                selector.skip_candidate(f"{image_size} px", str(error).rstrip("."))
                break
            if not selector.try_candidate(trunk):
                break
        self.selection, winner = selector.build_selection(), selector.winner
        progress.log_info(f"Selected backbone: {winner.label}.")
        used_seconds = time.monotonic() - start_time + selector.estimate_additional_seconds(winner)
        return _reduce_timeout(winner.plan, used_seconds), winner.backbone


def _create_trunk(plan: Plan, backbone: Backbone) -> CandidateTrunk:
    """Return the plan's trunk. Settings with which its study couldn't run raise now, before any probe."""
    with closing(ExperimentContext(plan, backbone)):
        SearchSpace.from_settings(plan.resolved)
    return CandidateTrunk(plan, backbone)


def _reduce_timeout(plan: Plan, used_seconds: float) -> Plan:
    if (search := plan.resolved.search) is None or search.timeout is None:
        return plan
    timeout = search.timeout - min(used_seconds, _TIMEOUT_FRACTION * search.timeout)
    return replace(plan, resolved=replace(plan.resolved, search=replace(search, timeout=timeout)))
