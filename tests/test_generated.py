"""The generated files: the stub, the reference pages and the notebook."""

import inspect
import pydoc

import jedi
import nbformat
import pytest

import mtl_core
from docs.generate import tutorial
from docs.generate.__main__ import render_files
from docs.generate.public_api import list_functions
from mtl_core import api
from mtl_core.cli.main import cli

EXPORTED_NAMES = [function.__name__ for function in list_functions()]
PAGE_TEMPLATE = "One\n\n```python\n1\n```\n{}\nTwo\n\n```python\n2\n```\n{}\n```sh\nls\n```\n"


def render_help(function):
    return pydoc.plain(pydoc.render_doc(function))


def test_generated_files_are_up_to_date():
    stale = [
        path.name for path, content in render_files().items() if path.read_text(encoding="utf-8") != content
    ]
    assert not stale, "Run `make docs`."


def test_every_public_api_function_is_exported():
    public_names = {
        name
        for name, function in inspect.getmembers(api, inspect.isfunction)
        if function.__module__ == api.__name__ and not name.startswith("_")
    }
    assert public_names == set(EXPORTED_NAMES)


@pytest.mark.parametrize("name", [name for name in EXPORTED_NAMES if name in cli.commands])
def test_every_option_is_documented_keyword(name):
    function = getattr(mtl_core, name)
    options = {option.name for option in cli.commands[name].params} - {"as_json"}
    if name == "predict":  # The function returns the table that the command writes.
        options.remove("out")
    assert options == set(inspect.signature(function).parameters)
    help_text = render_help(function)
    assert [option for option in options if f"{option}: " not in help_text] == []


def test_help_shows_keyword_type_default_and_description():
    help_text = render_help(mtl_core.tune)
    assert "trials: int | None = 30" in help_text
    assert "weights: str | Mapping[str, float] | None = None" in help_text
    assert f"trials: {mtl_core.tune.settings_class.model_fields['trials'].description}" in help_text


def test_stub_gives_static_keyword_completion(project):
    script = jedi.Script(
        "import mtl_core\nmtl_core.tune(tri",
        project=jedi.Project(project),
        environment=jedi.InterpreterEnvironment(),
    )
    assert [completion.name for completion in script.complete()] == ["trials="]


def test_replace_outputs_puts_each_output_after_its_step():
    markdown = tutorial.replace_outputs(PAGE_TEMPLATE.format("\n```text\nold\n```\n", ""), ["", "a\\1\n\nb"])
    assert markdown == PAGE_TEMPLATE.format("", "\n```text\na\\1\n\nb\n```\n")


def test_render_notebook_keeps_prose_code_and_outputs():
    markdown = PAGE_TEMPLATE.format("", "\n```text\na\\1\n\nb\n```\n")
    notebook = nbformat.reads(tutorial.render_notebook(markdown), as_version=4)
    nbformat.validate(notebook)
    assert [cell.source for cell in notebook.cells] == ["One", "1", "Two", "2", "```sh\nls\n```"]
    assert (notebook.cells[1].outputs, notebook.cells[3].outputs[0].text) == ([], "a\\1\n\nb\n")


def test_anonymize_paths_replaces_working_and_project_directories(project, tmp_path):
    assert tutorial.anonymize_paths(f"in {tmp_path}/a.db", tmp_path) == "in /home/you/tutorial/a.db"
    assert tutorial.anonymize_paths(f"{project}/a.py: 1", tmp_path) == "/home/you/mtl-core/a.py: 1"
