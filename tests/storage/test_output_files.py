import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mtl_core.errors import MtlError
from mtl_core.storage.output_files import open_output_file

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes, pipes and rlimits")


def write_output(path, content, command="predict"):
    with open_output_file(path, command) as stream:
        stream.write(content)


@pytest.fixture
def output_path(tmp_path):
    """A file that `mtl predict` wrote, with the content b"first"."""
    write_output(tmp_path / "new/answers.csv", b"first")
    return tmp_path / "new/answers.csv"


def test_unedited_output_is_replaced(output_path):
    write_output(output_path, b"second")
    assert [path.read_bytes() for path in output_path.parent.iterdir()] == [b"second"]


def test_copy_of_output_is_not_replaced(output_path):
    copy_path = output_path.copy(output_path.with_name("labels.csv"))
    with pytest.raises(MtlError, match=r"labels\.csv"):
        write_output(copy_path, b"second")
    assert copy_path.read_bytes() == b"first"


def test_output_of_other_command_is_not_replaced(output_path):
    with pytest.raises(MtlError, match=r"answers\.csv.*mtl check"):
        write_output(output_path, b"second", command="check")
    assert output_path.read_bytes() == b"first"


def test_output_edited_during_write_is_not_replaced(output_path):
    with pytest.raises(MtlError, match=r"answers\.csv"), open_output_file(output_path, "predict"):
        output_path.write_bytes(b"edited")
    assert [path.read_bytes() for path in output_path.parent.iterdir()] == [b"edited"]


@posix_only
@pytest.mark.parametrize(
    ("failure", "exit_code"),
    [("os._exit(9)", 9), ("resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))", 1)],
    ids=["kill", "full_disk"],
)
def test_failed_write_leaves_old_output_intact_and_replaceable(
    output_path, start_process, failure, exit_code
):
    script = f"""
import os, pathlib, resource, sys
from {open_output_file.__module__} import {open_output_file.__name__} as open_output
with open_output(pathlib.Path(sys.argv[1]), "predict") as stream:
    stream.write(bytes(100_000))
    {failure}
    stream.write(b"the rest")
"""
    process = start_process("python", "-c", script, output_path)
    _, stderr = process.communicate()
    assert process.returncode == exit_code
    assert (f"MtlError: {output_path}" in stderr) == (exit_code == 1)
    assert output_path.read_bytes() == b"first"
    write_output(output_path, b"second")


@posix_only
def test_symlink_is_followed_and_mode_is_preserved(output_path, tmp_path):
    (tmp_path / "link").symlink_to(output_path)
    output_path.chmod(0o600)
    write_output(tmp_path / "link", b"second")
    assert (output_path.read_bytes(), stat.S_IMODE(output_path.stat().st_mode)) == (b"second", 0o600)


@posix_only
def test_named_pipe_is_written_directly(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        write_output(pipe, b"streamed")
    assert (received.result(), pipe.is_fifo()) == (b"streamed", True)


def test_empty_file_is_replaced(tmp_path):
    (tmp_path / "empty").touch()
    write_output(tmp_path / "empty", b"content")
    assert (tmp_path / "empty").read_bytes() == b"content"
