"""Generators of the type stub, the reference pages and the notebook. `make docs` runs them."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[2]
GENERATED_NOTICE = "Written by `make docs`, from the declarations. Edit those, not this file."
