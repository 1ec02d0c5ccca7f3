import io

import pytest

from mtl_core.runtime.progress import log_info
from mtl_core.runtime.result import Result
from mtl_core.runtime.terminal import escape_if_terminal

TEXT = "兔\x1b[2J\x9b\r\u202e\nb"
ESCAPED_TEXT = "兔\\x1b[2J\\x9b\\r\\u202e\nb"


def test_log_info_escapes_control_characters(capsys):
    log_info(TEXT)
    assert capsys.readouterr().err == f"{ESCAPED_TEXT}\n"


def test_result_repr_escapes_control_characters():
    class LabelResult(Result):
        def format_summary(self):
            return [TEXT]

    assert repr(LabelResult()) == ESCAPED_TEXT


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, ESCAPED_TEXT), (False, TEXT)])
def test_data_stream_is_escaped_only_on_terminal(is_terminal, expected):
    stream = io.StringIO(newline="")
    stream.isatty = lambda: is_terminal
    escape_if_terminal(stream).write(TEXT)
    assert stream.getvalue() == expected
