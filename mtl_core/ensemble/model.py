"""A fitted model: one or more trained networks whose weighted logits are summed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.fit import TrainedRun
from mtl_core.experiment.plan import NO_ROWS, Plan
from mtl_core.experiment.run_logging import ValidationLogits
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Floats, Indices
from mtl_core.models.network import Network
from mtl_core.models.stacking import average_stacked_branches
from mtl_core.settings.resolved import TrainingConfig
from mtl_core.tracking.runs import Run
from mtl_core.training.checkpoints import StateDict

_BATCH_SIZE = 16


@dataclass(frozen=True)
class Member:
    """One trained tail with its heads. After a refit, `config` and `weights` differ from the source's."""

    source: TrainedRun
    config: TrainingConfig
    weights: StateDict
    ensemble_weights: Mapping[str, float]  # by task: the factor on this member's logits

    @classmethod
    def from_run(cls, source: TrainedRun, ensemble_weights: Mapping[str, float]) -> Self:
        return cls(source, source.settings.config, source.weights, ensemble_weights)

    def build_network(self, context: ExperimentContext) -> Network:
        """Return the network as it is served, with any low-rank updates merged into its weights."""
        network = context.create_training_data(self.config, NO_ROWS, NO_ROWS).create_network(self.config)
        network.load_weights(self.weights)
        return network.merge_updates(half=self.config.precision == "auto").eval()


@dataclass(frozen=True, kw_only=True)
class FittedModel:
    run: Run  # the run that holds the model
    members: Sequence[Member]
    decoder: Decoder  # not calibrated
    train_rows: Indices
    val_rows: Indices  # the rows that selected it
    validation_logits: ValidationLogits | None
    is_refit: bool = False

    @classmethod
    def from_members(
        cls, plan: Plan, run: Run, members: Sequence[Member], validation_logits: ValidationLogits | None
    ) -> Self:
        train_rows, val_rows = plan.select_rows()
        return cls(
            run=run,
            members=members,
            decoder=plan.decoder,
            train_rows=train_rows,
            val_rows=val_rows,
            validation_logits=validation_logits,
        )

    @classmethod
    def from_run(cls, plan: Plan, source: TrainedRun) -> Self:
        """Return the model that consists of the run's best checkpoint."""
        member = Member.from_run(source, dict.fromkeys(plan.config.loss_weights, 1.0))
        return cls.from_members(plan, source.run, [member], source.validation_logits)

    @property
    def configs(self) -> list[TrainingConfig]:
        return [member.config for member in self.members]

    @property
    def held_out_logits(self) -> Floats | None:
        """The logits of `val_rows` from networks that didn't train on them, if the run logged those."""
        if self.validation_logits is None:
            return None
        # A refit runs to the last epoch, by which a network is more confident than at its best one.
        return self.validation_logits.last_epoch if self.is_refit else self.validation_logits.best_epoch

    def get_logit_weights(self, member: Member) -> NDArray[np.float32]:
        """Return the member's ensemble weight for each of the model's logits."""
        by_task = [member.ensemble_weights[task.name] for task in self.decoder.tasks]
        return np.repeat(by_task, self.decoder.output_widths).astype(np.float32)

    def compute_logits(self, context: ExperimentContext, rows: Indices) -> Floats:
        """Compute the (rows, outputs) logits in PyTorch, which rounds otherwise than the exported graph."""
        logits = np.zeros((len(rows), sum(self.decoder.output_widths)), np.float32)
        for member in self.members if len(rows) else ():
            networks = [member.build_network(context)]
            data = context.create_training_data(member.config, NO_ROWS, rows)
            branch_logits = data.compute_branch_logits(networks, rows, _BATCH_SIZE)
            member_logits = average_stacked_branches(networks, branch_logits)[0]
            logits += self.get_logit_weights(member) * member_logits.cpu().numpy()
        return logits
