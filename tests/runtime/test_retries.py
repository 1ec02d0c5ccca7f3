from unittest.mock import Mock

import pytest

from mtl_core.runtime.retries import call_with_retries


def is_connection_error(error):
    return isinstance(error, ConnectionError)


def test_call_with_retries_returns_first_success():
    request = Mock(side_effect=[ConnectionError, ConnectionError, "response"])
    assert call_with_retries(request, (0, 0), is_connection_error) == "response"


@pytest.mark.parametrize(("error_type", "call_count"), [(ConnectionError, 3), (PermissionError, 1)])
def test_call_with_retries_raises_last_error(error_type, call_count):
    request = Mock(side_effect=error_type)
    with pytest.raises(error_type):
        call_with_retries(request, (0, 0), is_connection_error)
    assert request.call_count == call_count
