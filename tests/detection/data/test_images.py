import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

import detection
from detection.data import images
from detection.data.images import image_size, read_image, verified_size

GREYS = np.kron(np.array([[20, 90, 160], [250, 200, 60]], np.uint8), np.ones((16, 16), np.uint8))
RGB = np.dstack([GREYS] * 3)


def assert_same_image(source):
    image, size = read_image(source)
    assert size == (48, 32) and np.abs(np.asarray(image).astype(int) - RGB).max() <= 2


@pytest.mark.parametrize(
    ("mode", "format"), [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGB", "TIFF")]
)
def test_modes_and_formats_whatever_the_name(tmp_path, mode, format):
    options = {"quality": 100} if format == "JPEG" else {}
    Image.fromarray(GREYS).convert(mode).save(tmp_path / "image.jpg", format, **options)
    assert_same_image(tmp_path / "image.jpg")


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_are_scaled(tmp_path, suffix):
    Image.fromarray(GREYS.astype(np.uint16) * 257).save(tmp_path / f"image.{suffix}")
    assert_same_image(tmp_path / f"image.{suffix}")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    path = tmp_path / f"image.{suffix}"
    exif[0x112] = orientation
    Image.fromarray(np.rot90(RGB, turns)).save(
        path, exif=exif, **{"jpg": {"quality": 100}, "webp": {"lossless": True}}.get(suffix, {})
    )
    assert image_size(path) == (48, 32)
    assert_same_image(path)
    assert_same_image(Image.open(path))


def test_arrays_and_transparency():
    for array in (GREYS, GREYS[..., None], RGB, RGB.astype(np.uint16) * 257):
        assert_same_image(array)
    assert (np.asarray(read_image(np.zeros((2, 2, 4), np.uint8))[0]) == 255).all()
    for array in (RGB / 255, RGB.transpose(2, 0, 1), RGB[:0]):
        with pytest.raises(detection.InputError, match="an image array must be"):
            read_image(array)


def test_a_large_photo_is_decoded_small_but_keeps_its_size(tmp_path, monkeypatch):
    Image.new("RGB", (6000, 4000)).save(tmp_path / "photo.jpg")
    image, size = read_image(tmp_path / "photo.jpg", 416)
    assert (image.size, size) == ((750, 500), (6000, 4000))
    monkeypatch.setattr(images, "MAX_PIXELS", 10**6)
    with pytest.raises(detection.InputError, match=r"photo.jpg: the image is over the limit"):
        image_size(tmp_path / "photo.jpg")


def write_sixteen_bit_png(path, pixels):
    """Pillow can't write 16 bits for each colour."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_fewer_bits_in_a_sixteen_bit_file_keep_their_contrast(tmp_path, bits):
    colours = RGB.astype(np.uint16) << (bits - 8)
    write_sixteen_bit_png(tmp_path / "colour.png", colours)
    for name in ("grey.png", "grey.tif"):
        Image.fromarray(colours[..., 0]).save(tmp_path / name)
    for source in (colours, *tmp_path.iterdir()):
        assert_same_image(source)


@pytest.mark.parametrize("compression", [1, 5], ids=["raw", "LZW"])
@pytest.mark.parametrize("channels", [3, 4])
def test_twelve_bit_colour_in_a_tiff(tmp_path, compression, channels):
    cv2 = pytest.importorskip("cv2")
    pixels = np.dstack([RGB.astype(np.uint16) << 4, np.full(GREYS.shape, 65535, np.uint16)])[..., :channels]
    cv2.imwrite(str(tmp_path / "a.tif"), pixels, [cv2.IMWRITE_TIFF_COMPRESSION, compression])
    assert_same_image(tmp_path / "a.tif")


@pytest.mark.parametrize("read", [read_image, verified_size])
def test_each_refusal_names_its_real_cause(tmp_path, read):
    Image.fromarray(GREYS.astype(np.float32)).save(tmp_path / "float.tif")
    Image.fromarray(RGB).save(tmp_path / "raw.dng", "TIFF")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "page.jpg").write_text("<html>")
    causes = {
        "float.tif": "floating-point pixels",
        "raw.dng": ".dng images are not read",
        "empty.jpg": "the file is empty",
        "page.jpg": "this is not an image",
        "gone.jpg": "No such file",
    }
    for name, cause in causes.items():
        with pytest.raises(detection.InputError, match=f"{name}: {cause}"):
            read(tmp_path / name)


def size_or_none(read, path):
    try:
        return read(path)
    except detection.InputError:
        return None


@pytest.mark.filterwarnings("ignore")  # Pillow warns of damaged EXIF, and of huge sizes
@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"restart_marker_rows": 1}, {"progressive": True}], ids=str
)
def test_the_quick_check_finds_all_the_damage_that_decoding_does(tmp_path, options):
    rng = np.random.default_rng(0)
    path = tmp_path / "a.jpg"
    Image.fromarray(rng.integers(256, size=(40, 56, 3), dtype=np.uint8)).save(path, **options)
    original = path.read_bytes()
    refused = 0
    for _ in range(500):
        start = rng.integers(len(original))
        length = rng.choice([0, 1, 1, 2, 50, len(original)])
        junk = [b"", b"\xff", b"\xff\xd9", b"\xff\xc4", bytes(50), rng.bytes(1), rng.bytes(50)][rng.integers(7)]
        path.write_bytes(original[:start] + junk + original[start + length :])
        wanted = size_or_none(lambda path: read_image(path)[1], path)
        assert size_or_none(verified_size, path) == wanted
        assert wanted is None or image_size(path) == wanted
        refused += wanted is None
    assert 50 < refused < 450


def test_importing_the_loader_changes_no_warning_filter():
    before = "import warnings, numpy, PIL.Image, minidl; before = warnings.filters[:]"
    subprocess.run(
        [sys.executable, "-c", f"{before}; import detection.data.images; assert warnings.filters == before"], check=True
    )
