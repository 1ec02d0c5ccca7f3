"""The HTML output of `mtl explain`: a single page without scripts, network requests or other files."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from mtl_core.attribution.explainer import Explanation, ExplanationFigures
from mtl_core.attribution.saliency import COLORMAP


def render_explanations(
    title: str, explained_images: Sequence[tuple[Explanation, ExplanationFigures]], notes: Sequence[str]
) -> bytes:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["shorten_path"] = _shorten_path
    template = environment.get_template("explanation.html")
    html = template.render(title=title, explained_images=explained_images, notes=notes, colormap=COLORMAP)
    return html.encode(errors="replace")  # Undecodable file names contain lone surrogates.


def _shorten_path(path: str) -> str:
    """Keep the file and its parent directory. The page gets shared, and must not reveal local paths."""
    return "/".join(Path(path).parts[-2:])
