import pytest
import torch

from mtl_core.errors import MtlError
from mtl_core.training.optimization import flatten_optimizer_state, load_optimizer_state

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
}


def create_stepped_optimizer(name, gradient=1.0):
    """Return an optimizer after one step, in which only the second of two parameters had a gradient."""
    parameters = [torch.nn.Parameter(torch.zeros(size)) for size in (2, 3)]
    parameters[1].grad = torch.full((3,), gradient)
    optimizer = OPTIMIZERS[name](parameters)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_state_round_trips(name):
    expected, optimizer = (
        flatten_optimizer_state(create_stepped_optimizer(name)),
        create_stepped_optimizer(name, 2.0),
    )
    load_optimizer_state(optimizer, expected)
    torch.testing.assert_close(flatten_optimizer_state(optimizer), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"0.step": torch.ones(())}, r"0\.exp_avg .*\(2,\)"),
        ({"1.exp_avg": torch.ones(4)}, r"1\.exp_avg .*\(4,\).*\(3,\)"),
        ({"2.exp_avg": torch.ones(5)}, r"2\.exp_avg.*\(5,\)"),
    ],
    ids=["missing", "misshapen", "unexpected"],
)
def test_optimizer_state_error_gives_key_and_shapes(overrides, pattern):
    optimizer = create_stepped_optimizer("adamw")
    with pytest.raises(MtlError, match=pattern):
        load_optimizer_state(optimizer, flatten_optimizer_state(optimizer) | overrides)
