import runpy
import sys

import pytest
from PIL import Image

from mtl_core.reports import drawing


@pytest.mark.parametrize("has_system_fonts", [True, False])
def test_draw_text_distinguishes_characters_of_any_script_without_matplotlib(
    has_system_fonts, tmp_path, monkeypatch
):
    for module_name in {"matplotlib", *(name for name in sys.modules if name.startswith("matplotlib."))}:
        monkeypatch.setitem(sys.modules, module_name, None)
    if not has_system_fonts:
        monkeypatch.setenv("XDG_DATA_DIRS", str(tmp_path))
        monkeypatch.setenv("WINDIR", str(tmp_path))
    draw_text = runpy.run_path(drawing.__file__)["draw_text"]  # Executed anew, so its font caches are empty.

    characters, renderings = ["猫", "犬", "к", "п", "é", "ü", "\udcff", " "], set()
    for character in characters:
        canvas = Image.new("RGB", (80, 20), "white")
        draw_text(canvas, (0, 10), character)
        renderings.add(canvas.tobytes())
    assert len(renderings) == len(characters)
