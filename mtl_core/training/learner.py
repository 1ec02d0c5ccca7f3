"""One trial's network on one fold, with its optimizer and its loss weighting."""

from collections.abc import Mapping

from torch import Tensor

from mtl_core.extensions.errors import ExtensionError
from mtl_core.models.network import Network, check_state_dict
from mtl_core.settings.resolved import TrainingConfig
from mtl_core.training.checkpoints import StateDict
from mtl_core.training.custom_losses import CustomLoss
from mtl_core.training.loss_weighting import create_weighting
from mtl_core.training.optimization import create_optimizer, flatten_optimizer_state, load_optimizer_state


class Learner:
    """All of the state that training changes. Trials of one batch share none of it."""

    def __init__(self, network: Network, config: TrainingConfig, losses: Mapping[int, CustomLoss]) -> None:
        self.network, self.config = network, config
        self.losses = losses  # the user's, by task index
        self.error: ExtensionError | None = None  # that one of them raised
        device = next(network.parameters()).device
        self.weighting = create_weighting(config.weighting, list(config.loss_weights.values())).to(device)
        self.optimizer = create_optimizer(network, self.weighting, config)

    def compute_custom_losses(
        self, task_index: int, branch_logits: Tensor, targets: Tensor, row_weights: Tensor
    ) -> Tensor:
        """Return the (B,) losses of the user's loss. After an error they are 0, so that the batch goes on."""
        if not self.error:
            try:
                return self.losses[task_index].compute_row_losses(branch_logits, targets, row_weights)
            except ExtensionError as error:
                self.error = error
        return branch_logits.sum(dim=(1, 2)) * 0

    def update_parameters(self, keep_gradient_buffers: bool) -> None:
        """Apply the accumulated gradients, and reset them."""
        self.weighting.finish_batch(self.network)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=not keep_gradient_buffers)

    def copy_weights(self) -> StateDict:
        """Return the weights as a checkpoint holds them."""
        # float16 is finer than the bfloat16 that precision `auto` may compute in, and halves a checkpoint.
        return self.network.copy_weights(half=self.config.precision == "auto")

    def create_snapshot(self) -> dict[str, StateDict]:
        """Return the keyword arguments for `restore_snapshot`, on the CPU."""
        return {
            "latest": self.network.copy_weights(),
            # Parameters only: an aggregator's buffers are recreated in each epoch.
            "weighting": {key: tensor.detach().cpu() for key, tensor in self.weighting.named_parameters()},
            "optimizer": flatten_optimizer_state(self.optimizer),
        }

    def restore_snapshot(self, latest: StateDict, weighting: StateDict, optimizer: StateDict) -> None:
        """Load a snapshot. A missing, unexpected or misshapen key raises `MtlError`."""
        self.network.load_weights(latest)
        check_state_dict(weighting, dict(self.weighting.named_parameters()), "Loss weighting state")
        self.weighting.load_state_dict(weighting)
        load_optimizer_state(self.optimizer, optimizer)
