"""Files, arrays and Datasets give the same pixels, on a scale that no training record can change."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from dpadv.data import Data, load_data
from tests.data.test_splits import COLOUR, GREY, assert_same, make

LABELS = np.array([0, 0, 0, 1, 1, 1, 2, 2, 0, 1, 1, 2])  # sorted in each split, as a folder lists them
MASKS = GREY // 128


def arrays(images, **options):
    return make(np.asarray(images), LABELS, **options)


def dataset(images, **options):
    records = list(zip(images, LABELS, strict=True))
    return Data.from_datasets(records[:8], records[8:], **options)


def pillow(images, **options):
    return dataset([Image.fromarray(image) if isinstance(image, np.ndarray) else image for image in images], **options)


def save_tiff(image, path):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, "TIFF")


def save_png(image, path):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, "PNG")


@pytest.fixture
def files(tmp_path_factory):
    def load(images, save=save_tiff, **options):
        root = tmp_path_factory.mktemp("images")
        for row, (image, label) in enumerate(zip(images, LABELS, strict=True)):
            folder = root / ("train" if row < 8 else "test") / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            save(image, folder / f"{row:02d}")
        load.paths = sorted(root.glob("*/*/*"), key=lambda path: path.name)
        return load_data(root, **options)

    return load


@pytest.fixture(params=["arrays", "dataset", "pillow", "files"])
def load(request, files):
    return {"arrays": arrays, "dataset": dataset, "pillow": pillow, "files": files}[request.param]


def at_depth(images, bits, dtype=np.uint16):
    return np.rint(images * ((2**bits - 1) / 255)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, bool, np.float32])
def test_pictures_of_zero_and_one_are_black_and_white(load, dtype):
    assert_same(load(MASKS.astype(dtype)), arrays(MASKS * 255))


def test_masks_beside_ordinary_pictures_and_after_to_tensor(load):
    mixed = np.where(np.arange(12)[:, None, None] % 2, MASKS, MASKS * 255)
    assert_same(load(mixed), arrays(MASKS * 255))
    assert_same(load(mixed / np.float32(255)), arrays(MASKS * 255))


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_the_bit_depth_comes_from_the_test_images(load, bits, dtype):
    assert_same(load(at_depth(GREY, bits, dtype)), arrays(GREY))


@pytest.mark.parametrize(
    ("images", "white"),
    [
        (at_depth(GREY, 11), 2047),
        (GREY.astype(np.float32), 255),
        (at_depth(GREY, 12) / np.float32(65535), 4095 / 65535),
    ],
)
def test_the_user_can_name_white(load, images, white):
    assert_same(load(images, pixel_max=white), arrays(GREY))


def changed(images, rows, values):
    images = images.copy()
    images[rows] = values
    return images


@pytest.mark.parametrize(
    "images",
    [
        changed(at_depth(GREY, 12), (3, 0, 0), 60_000),
        changed(at_depth(GREY, 12), (9, 0, 0), 60_000),
        changed(at_depth(GREY, 16), slice(8), at_depth(GREY[:8], 12)),
        changed(GREY, slice(8), MASKS[:8]),
        changed(MASKS, (3, 0, 0), 2),
        GREY // 16,
        at_depth(GREY, 12) / np.float32(65535),
        GREY.astype(np.int32) + 20,
    ],
    ids=["bright record", "hot pixel", "two depths", "training masks", "not a mask", "4 bits", "dim floats", "over"],
)
def test_a_scale_in_doubt_is_refused(load, images):
    with pytest.raises(ValueError, match="pixel_max"):
        load(images)


def test_no_training_record_changes_how_another_is_read(load):
    for images, odd, options in [(MASKS, 255, {}), (GREY, 1, {}), (at_depth(GREY, 12), 60_000, {"pixel_max": 4095})]:
        before, after = load(images, **options), load(changed(images, 0, odd), **options)
        assert torch.equal(before.train.pixels(slice(1, None)), after.train.pixels(slice(1, None)))


def test_a_dim_8_bit_set_is_not_stretched(load):
    assert np.array_equal(load(GREY // 6).train.pixels(slice(None))[..., 0], GREY[:8] // 6)


def test_a_folder_may_mix_8_and_12_bits(files):
    mixed = [image if row % 2 else at_depth(image, 12) for row, image in enumerate(GREY)]
    assert_same(files(mixed), arrays(GREY))
    with pytest.raises(ValueError, match="no test image is 16-bit"):
        files([*mixed[:8], *GREY[8:]])
    assert_same(files([*mixed[:8], *GREY[8:]], pixel_max=4095), arrays(GREY))


def save_deep_png(image, path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, channels = image.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = image.astype(">u2").view(np.uint8).reshape(height, -1)
    filtered = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)  # filter 2: less the row above
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(filtered.tobytes())) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def deep_tiff(order, compress):
    def save(image, path):
        body = image.astype(f"{order}u2").tobytes()
        body = zlib.compress(body) if compress else body
        tags = {256: image.shape[1], 257: image.shape[0], 258: 16, 259: 8 if compress else 1, 262: 2, 273: 8, 277: 3}
        tags |= {278: image.shape[0], 279: len(body)}
        table = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
        start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
        path.write_bytes(start + body + struct.pack(f"{order}H", len(tags)) + table + bytes(4))

    return save


def save_deep_ppm(image, path):
    path.write_bytes(b"P6 9 7 65535\n" + image.astype(">u2").tobytes())


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize(
    "save", [save_deep_png, save_deep_ppm, *(deep_tiff(order, packed) for order in "<>" for packed in (False, True))]
)
def test_16_bit_colour_keeps_its_low_bytes(files, save, bits):
    assert_same(files(at_depth(COLOUR, bits), save), arrays(COLOUR))
    opened = [Image.open(path) for path in files.paths]
    assert_same(pillow(opened), arrays(COLOUR))
    for image in opened:
        image.close()


@pytest.mark.parametrize("images", [GREY[..., None], COLOUR])
def test_16_bit_pictures_with_alpha(files, images):
    opaque = np.concatenate([at_depth(images, 12), np.full((12, 7, 9, 1), 65535, np.uint16)], -1)
    assert_same(files(opaque, save_deep_png), arrays(images))
    assert_same(arrays(opaque), arrays(images))
    assert_same(dataset(opaque), arrays(images))


@pytest.mark.parametrize("mode", ["P", "PA", "CMYK", "RGBA", "1", "LA"])
def test_pillow_modes_give_the_colours_that_they_show(files, mode):
    pictures = [Image.fromarray(image).quantize(16).convert(mode) for image in COLOUR]
    shown = arrays([np.asarray(picture.convert("L" if mode in ("1", "LA") else "RGB")) for picture in pictures])
    assert_same(pillow(pictures), shown)
    assert_same(files(pictures), shown)


def ink(shade, opacity=GREY, mode="RGBA"):
    return [Image.fromarray(np.stack([np.full_like(a, shade), a], -1)).convert(mode) for a in opacity]


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize(("shade", "shown"), [(0, 255 - GREY), (255, GREY)])
def test_ink_is_laid_on_a_background_that_shows_it(files, shade, shown, mode):
    assert_same(files(ink(shade, mode=mode), save_png), arrays(shown))
    assert_same(pillow(ink(shade, mode=mode)), arrays(shown))


def test_ink_in_a_palette_with_a_transparent_entry(files):
    def save(mask, path):
        picture = Image.frombytes("P", (9, 7), mask.tobytes())
        picture.putpalette([0] * 6)
        picture.save(path, "PNG", transparency=0)

    assert_same(files(MASKS, save), arrays(255 - 255 * MASKS))


def test_ink_in_the_training_set_alone(files):
    pictures = [*ink(0)[:4], *ink(255)[4:8], *GREY[8:]]
    assert_same(files(pictures, save_png), arrays(changed(GREY, slice(4), 255 - GREY[:4])))


def test_cut_outs_stored_on_black_stay_on_black_and_unused_alpha_is_ignored(files):
    shown = (COLOUR | 64) * MASKS[..., None]
    assert_same(files(np.concatenate([shown, 255 * MASKS[..., None]], -1), save_png), arrays(shown))
    assert_same(files(np.concatenate([COLOUR, 0 * MASKS[..., None]], -1), save_png), arrays(COLOUR))


def test_a_fourth_channel_of_data_is_kept():
    images = np.concatenate([COLOUR, GREY[..., None]], -1)
    assert np.array_equal(arrays(images).train.pixels(slice(None)), images[:8])
    assert_same(dataset(images), arrays(images))


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_several_pages_are_refused(files, kind):
    def save(image, path):
        Image.fromarray(image).save(path, kind, save_all=True, append_images=[Image.fromarray(255 - image)])

    with pytest.raises(ValueError, match="08 has 2 pages or frames"):
        files(GREY, save)
    with Image.open(files.paths[0]) as stack, pytest.raises(ValueError, match=r"record 0 .* has 2 pages"):
        pillow([stack, *GREY[1:]])


def test_a_preview_or_a_repeated_page_is_not_another_picture(files):
    def save(image, path):
        page, preview = Image.fromarray(image), Image.new("L", (3, 2))
        preview.encoderinfo = {"tiffinfo": {254: 1}}
        page.save(path, "TIFF", save_all=True, append_images=[page.copy(), preview])

    assert_same(files(GREY, save), arrays(GREY))


@pytest.mark.parametrize("sides", [(10, 40, 42, 44), (44, 10, 42, 40), (42, 44, 40, 10)])
def test_the_shape_ignores_the_order_of_the_test_files(files, sides):
    resized = [Image.fromarray(image).resize((side, side)) for image, side in zip(GREY[8:], sides, strict=True)]
    assert files([*GREY[:8], *resized]).shape == (1, 40, 40)


@pytest.mark.parametrize("side", [8193, 13_000, 60_000])
def test_a_huge_picture_is_refused_by_its_header(files, side):
    def save(image, path):
        path.write_bytes(b"P5 %d %d 255\n" % (side, side))

    with pytest.raises(ValueError, match=r"08 has .*pixels, over the limit"):
        files(GREY, save)


def test_a_huge_array_image_is_refused():
    with pytest.raises(ValueError, match="5000 x 5000 pixels, over the limit"):
        arrays(np.broadcast_to(np.uint8(0), (12, 5000, 5000)))
