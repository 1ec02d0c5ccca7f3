import subprocess
import sys

from mtl_core.runtime import shutdown

SCRIPT = f"""
import atexit, runpy, sys, threading

class Finalized:
    def __del__(self):
        print("finalized")

instance = Finalized()
atexit.register(print, "handler")
threading.Timer(0.05, print, ["thread"]).start()
runpy.run_path({shutdown.__file__!r})["skip_interpreter_finalization"](3)
sys.exit(3)
"""


def test_exit_skips_finalization_but_not_threads_handlers_or_buffered_output():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (process.stdout.split(), process.stderr, process.returncode) == (["thread", "handler"], "", 3)


def test_exit_writes_buffers_of_file_left_open(tmp_path):
    script = f"import sys; log = open(sys.argv[1], 'w'); log.write('epoch 1')\n{SCRIPT}"
    process = subprocess.run([sys.executable, "-c", script, tmp_path / "log"], capture_output=True)
    assert ((tmp_path / "log").read_text(), process.returncode) == ("epoch 1", 3)
