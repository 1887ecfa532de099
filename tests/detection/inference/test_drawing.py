import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image

import detection
from detection.inference import drawing, fonts
from detection.inference.views import cell_scores
from detection.metrics import plots
from detection.metrics.analysis import Evaluation
from detection.metrics.tables import DetectionTable

from helpers import dataset, sample


def one_detection(name):
    return detection.Detections(np.array([[20.0, 30, 80, 60]]), np.array([0.5]), np.array([1]), ["other", name])


def drawn(name):
    return detection.draw_detections(Image.new("RGB", (100, 80)), one_detection(name)).tobytes()


def write_font(path, heights):
    """A font that has only these characters, each as a triangle of its own height."""
    glyphs = {".notdef": TTGlyphPen(None).glyph()}
    for character, height in heights.items():
        pen = TTGlyphPen(None)
        pen.moveTo((0, 0))
        pen.lineTo((400, height))
        pen.lineTo((800, 0))
        pen.closePath()
        glyphs[f"uni{ord(character):X}"] = pen.glyph()
    font = FontBuilder(1000)
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap({ord(character): f"uni{ord(character):X}" for character in heights})
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (900, 0)))
    font.setupHorizontalHeader(ascent=900, descent=-100)
    font.setupNameTable({"familyName": "Triangles", "styleName": "Regular", "psName": "Triangles"})
    font.setupOS2(usWeightClass=400)
    font.setupPost()
    font.save(path)
    return str(path)


@pytest.fixture
def installed(monkeypatch):
    """The list of the system's fonts, empty at first."""
    files = []
    monkeypatch.setattr(fonts, "installed_fonts", lambda: files)
    caches = [fonts.font_with, drawing.text_mask]
    for cache in caches:
        cache.cache_clear()
    yield files
    for cache in caches:
        cache.cache_clear()


def test_a_name_that_no_font_has_is_drawn_as_its_number(installed):
    assert drawn("猫") == drawn("class 1: \\u732b")
    assert fonts.drawn_name("кот", 1) == "кот"
    assert fonts.escaped("é猫.jpg") == "é\\u732b.jpg"


@pytest.mark.filterwarnings("error")
def test_an_installed_font_draws_what_the_default_lacks(installed, tmp_path):
    (tmp_path / "damaged.ttf").write_bytes(b"not a font")
    font = write_font(tmp_path / "triangles.ttf", {"猫": 800, "狗": 300})
    installed += [str(tmp_path / "damaged.ttf"), font]
    assert len({drawn("猫"), drawn("狗"), drawn("class 1: \\u732b")}) == 3
    assert fonts.text_runs("猫 0.5") == [("猫", font), (" 0.5", fonts.default_font())]

    data = dataset([sample([[20, 30, 80, 60]], [1])], 2)
    data.names = ["other", "猫"]
    plots.save_confusion(Evaluation(DetectionTable.of([one_detection("猫")]), data), tmp_path / "confusion.png")


def test_the_box_is_drawn_where_it_is_and_not_on_the_callers_image():
    image = Image.new("RGB", (100, 80))
    result = detection.draw_detections(image, one_detection("cat"), side=None)
    assert result.getpixel((20, 45)) == result.getpixel((80, 60)) == drawing.colour_of(1)
    assert result.getpixel((50, 45)) == (0, 0, 0)
    assert image.getbbox() is None
    smaller = detection.draw_detections(np.asarray(image), one_detection("cat"), ["a", "b"], side=50)
    assert smaller.size == (50, 40)
    assert smaller.getpixel((40, 30)) == drawing.colour_of(1)


def test_two_classes_of_one_box_both_show_their_names():
    image = Image.new("RGB", (100, 80))
    drawing.draw_marks(image, [drawing.Mark((20, 30, 80, 60), colour, "name") for colour in [(9, 0, 0), (0, 9, 0)]])
    assert {(9, 0, 0), (0, 9, 0)} < {colour for _, colour in image.getcolors()}


def test_a_sheet_of_labels_shows_the_rare_classes_too(tmp_path):
    Image.new("RGB", (100, 50)).save(tmp_path / "a.png")
    labels = [0] * 70 + [1] + [0] * 20 + [2]
    data = dataset([sample([[10, 20, 60, 40]], [k], size=(100, 50), path=tmp_path / "a.png") for k in labels], 4)
    assert drawing.varied_images(data, 3) == [0, 70, 91]
    assert len(drawing.varied_images(data, 16)) == 16
    assert drawing.varied_images(data[:2], 16) == [0, 1]
    colours = {colour for _, colour in drawing.draw_labelled_sheet(data, 4).getcolors(1 << 20)}
    assert [drawing.colour_of(label) in colours for label in range(4)] == [True, True, True, False]


def test_a_coarse_cell_has_the_best_score_of_the_fine_cells_in_it():
    scores = np.zeros((2 * 1 + 4 * 2 * 3, 1))
    scores[0] = 0.3
    scores[2 + (1 * 4 + 2) * 3 + 1] = 0.8  # row 1, column 2, second box
    assert cell_scores(scores, [(2, 1), (4, 2)], [1, 3]).tolist() == [[[0.3], [0.8]]]
