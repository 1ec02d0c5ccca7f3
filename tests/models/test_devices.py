import pytest

from mtl_core.errors import MtlError
from mtl_core.models.devices import select_device
from tests.simulated_device import SimulatedDevice

DEVICE_ERRORS = {
    "cuda": "CUDA error: no kernel image is available for execution on the device\nCompile with more.",
    "mps": "MPS backend out of memory (MPS allocated: 0 bytes). Tried to allocate 256 bytes on private pool.",
}


@pytest.mark.parametrize(("device_type", "error"), DEVICE_ERRORS.items(), ids=DEVICE_ERRORS)
def test_auto_falls_back_from_failing_device_and_reports_once(device_type, error, capsys):
    with SimulatedDevice(device_type, error_message=error):
        assert [select_device("auto", on_pixels=True).type for _ in range(2)] == ["cpu", "cpu"]
    assert capsys.readouterr().err.count(error[:25]) == 1


@pytest.mark.parametrize(("device_type", "error"), DEVICE_ERRORS.items(), ids=DEVICE_ERRORS)
def test_explicit_failing_device_raises(device_type, error):
    with (
        SimulatedDevice(device_type, error_message=error),
        pytest.raises(MtlError, match=f"{error[:25]}.*--device cpu"),
    ):
        select_device(device_type)


def test_unavailable_device_index_raises():
    with SimulatedDevice("cuda"), pytest.raises(MtlError, match=r"cuda:1.*--device auto"):
        select_device("cuda:1")


@pytest.mark.parametrize(("device_type", "expected_on_features"), [("cuda", "cuda"), ("mps", "cpu")])
def test_auto_selects_mps_only_for_training_on_pixels(device_type, expected_on_features):
    with SimulatedDevice(device_type):
        assert select_device("auto").type == expected_on_features
        assert select_device("auto", on_pixels=True).type == select_device(device_type).type == device_type
