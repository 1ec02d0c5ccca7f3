import os
import sys
import time

import psutil
import pytest

from mtl_core.runtime.background_call import BackgroundCall
from tests.child_processes import wait_for_exit, wait_for_new_children


def test_call_receives_its_arguments(tmp_path):
    with wait_for_new_children():
        call = BackgroundCall(os.makedirs, tmp_path / "a" / "b", exist_ok=True)
    call.close()
    assert (tmp_path / "a" / "b").is_dir()


@pytest.mark.slow
def test_failure_is_neither_raised_nor_printed(tmp_path, capfd):
    with wait_for_new_children():
        call = BackgroundCall(os.rmdir, tmp_path / "missing")
    call.close()
    assert capfd.readouterr() == ("", "")


def test_close_kills_running_call():
    earlier_children = set(psutil.Process().children())
    call = BackgroundCall(time.sleep, 600)
    (child,) = set(psutil.Process().children()) - earlier_children
    call.close()
    assert not child.is_running()


def test_missing_interpreter_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with wait_for_new_children():
        call = BackgroundCall(os.mkdir, tmp_path / "a")
    call.close()
    assert not (tmp_path / "a").exists()


@pytest.mark.slow
def test_call_ends_when_parent_is_killed(start_process):
    code = f"""
import time
from {BackgroundCall.__module__} import BackgroundCall
call = BackgroundCall(time.sleep, 600)
print(flush=True)
time.sleep(600)
"""
    parent = start_process(sys.executable, "-c", code)
    parent.stdout.readline()
    (child,) = psutil.Process(parent.pid).children()
    parent.kill()
    wait_for_exit(child)


def test_argument_that_cannot_be_pickled_starts_no_process():
    assert BackgroundCall(print, lambda: None)._process is None
