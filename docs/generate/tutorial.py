"""docs/tutorial.ipynb, from docs/tutorial.md.

A step is a `python` block of the page. A `text` block directly after it is its output.
"""

import os
import re
import socket
import sys
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import v4

from docs.generate import PROJECT_ROOT
from mtl_core.settings.loading import get_cache_directory

PAGE_PATH = PROJECT_ROOT / "docs/tutorial.md"
NOTEBOOK_PATH = PROJECT_ROOT / "docs/tutorial.ipynb"
SERVING_PORT = "5001"  # `run_notebook` replaces it with a free port.

STEP_PATTERN = re.compile(
    r"^```python\n(?P<code>.*?)\n```\n(?:\n```text\n(?P<output>.*?)\n```\n)?", re.M | re.S
)


def render_notebook(markdown: str) -> str:
    """Convert the page to a notebook's JSON, with a code cell for each step."""
    cells = []
    # `split` yields (prose, code, output) for each step, and then the trailing prose alone.
    for prose, code, output in batched([*STEP_PATTERN.split(markdown), None, None], 3, strict=True):
        if prose.strip():
            cells.append(v4.new_markdown_cell(prose.strip()))
        if code is not None:
            outputs = [v4.new_output("stream", name="stdout", text=output + "\n")] if output else []
            cells.append(v4.new_code_cell(code, outputs=outputs))
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"  # The default IDs are random.
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.writes(v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})) + "\n"


def replace_outputs(markdown: str, outputs: Sequence[str]) -> str:
    """Return the page with one of `outputs` after each step. An empty output gets no block."""
    remaining = iter(outputs)

    def render_step(match: re.Match[str]) -> str:
        output = next(remaining)
        return f"```python\n{match['code']}\n```\n" + (f"\n```text\n{output}\n```\n" if output else "")

    return STEP_PATTERN.sub(render_step, markdown)


def run_notebook(notebook_json: str, directory: Path, setup_code: str = "") -> list[str]:
    """Run `setup_code` and then each step in `directory`. Return their outputs, with anonymized paths."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = str(server.getsockname()[1])
    notebook = nbformat.reads(notebook_json, as_version=4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in code_cells:
        cell.source = cell.source.replace(SERVING_PORT, free_port)
    notebook.cells = [v4.new_code_cell(setup_code), *code_cells]
    client = NotebookClient(notebook, timeout=None, resources={"metadata": {"path": directory}})
    client.execute(env=_build_environment())
    return [anonymize_paths(_get_output_text(cell), directory) for cell in code_cells]


def anonymize_paths(text: str, directory: Path) -> str:
    """Replace this machine's paths, and the working directory `directory`, with paths under /home/you."""
    replacements = {
        str(Path.home()): "/home/you",
        str(PROJECT_ROOT): "/home/you/mtl-core",
        sys.prefix: "/home/you/mtl-core/.venv",
        str(get_cache_directory()): "/home/you/.cache/mtl-core",
        str(directory): "/home/you/tutorial",
        str(directory.resolve()): "/home/you/tutorial",
    }
    longest_first = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    return re.sub(rf"({longest_first})(?![\w-])", lambda match: replacements[match[1]], text)


def _build_environment() -> dict[str, str]:
    """Return environment variables that select this checkout's code, and none of the developer's stores."""
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(("MLFLOW_", "MTL_STORAGE"))
    }
    return inherited | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(PROJECT_ROOT),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "PYTHONWARNINGS": "ignore:IProgress not found",  # tqdm needs ipywidgets, which a reader has.
    }


def _get_output_text(cell: nbformat.NotebookNode) -> str:
    texts = [
        output.text if "text" in output else output.data["text/plain"].rstrip("\n") + "\n"
        for output in cell.outputs
    ]
    return "\n".join(line.rstrip() for line in "".join(texts).splitlines()).strip("\n")
