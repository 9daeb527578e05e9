import base64
import io
import re

import numpy as np
from PIL import Image

from photograft.io.html import Chart, Figure, Section, write_page


def test_write_page_escapes_all_text(tmp_path):
    name = '"><x>{{ 6 * 7 }} 馬 \udcff'
    figure = Figure([np.zeros((2, 2), np.uint8)], name)
    section = Section(name, name, {name: name}, [Chart(name, [(0, 1)])], [figure], name)
    write_page(tmp_path / "page.html", name, [section])
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<x>" not in page
    assert page.count("&#34;&gt;&lt;x&gt;{{ 6 * 7 }} 馬") >= 8


def test_images_are_embedded_downscaled_with_alpha(tmp_path):
    images = np.full((500, 4000, 3), 90, np.uint8), np.full((4, 6, 4), (200, 0, 0, 100), np.uint8)
    write_page(tmp_path / "page.html", "Title", [Section("Part", figures=[Figure(images)])])
    sources = re.findall(r'(?:src|href)="([^"]*)"', (tmp_path / "page.html").read_text("utf-8"))
    wide, translucent = (
        Image.open(io.BytesIO(base64.b64decode(source.partition(";base64,")[2]))) for source in sources
    )
    assert wide.width == 8 * wide.height < 2000
    assert translucent.getpixel((0, 0)) == (200, 0, 0, 100)


def test_chart_fills_viewport_with_zero_at_bottom():
    assert Chart("", [(0, 4), (5, 1), (10, 0)]).svg_points == "0.0,0.0 150.0,75.0 300.0,100.0"
    assert Chart("", [(0, 0)]).svg_points == "0.0,100.0"
