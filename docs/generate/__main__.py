"""Write the stub, the two reference pages and the tutorial's notebook."""

import argparse
import tempfile
from pathlib import Path

from docs.generate import PROJECT_ROOT, python_reference, settings_reference, stub, tutorial


def render_files() -> dict[Path, str]:
    """Return the content that each generated file should have."""
    return {
        PROJECT_ROOT / "mtl_core/__init__.pyi": stub.render_stub(),
        PROJECT_ROOT / "docs/settings-reference.md": settings_reference.render_page(),
        PROJECT_ROOT / "docs/python-reference.md": python_reference.render_page(),
        tutorial.NOTEBOOK_PATH: tutorial.render_notebook(tutorial.PAGE_PATH.read_text(encoding="utf-8")),
    }


def update_tutorial_outputs() -> None:
    """Run the tutorial, and write each step's output into its page."""
    markdown = tutorial.PAGE_PATH.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as directory:
        outputs = tutorial.run_notebook(tutorial.render_notebook(markdown), Path(directory))
    tutorial.PAGE_PATH.write_text(tutorial.replace_outputs(markdown, outputs), encoding="utf-8", newline="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", action="store_true", help="first run the tutorial, and paste in its output")
    if parser.parse_args().run:
        update_tutorial_outputs()
    for path, content in render_files().items():
        path.write_text(content, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
