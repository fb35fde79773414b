"""Decodes an image's file into the pixels that a viewer shows."""

import io
from contextlib import suppress

from PIL import Image, ImageCms, ImageOps

_SRGB = ImageCms.createProfile("sRGB")


def as_seen(data: bytes) -> Image.Image:
    """An image's first frame: upright, in 8-bit sRGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):
        image = _narrowed(image)
    is_gray = image.mode in ("1", "L", "LA")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode != "CMYK":
        image = image.convert("L" if is_gray else "RGB")
    # A viewer goes without a profile that is damaged, or is for another colour space.
    with suppress(ImageCms.PyCMSError):
        if profile:
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), _SRGB, outputMode="RGB")
                or image
            )
    image = image.convert("RGB")
    if alpha is None:
        return image
    image.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _narrowed(image: Image.Image) -> Image.Image:
    """Scales 16 bits of gray to 8. Pillow's own conversion clips them, which makes most white."""
    wide, levels = image.convert("I"), range(2**16)
    gray = wide.point([round(level / 257) for level in levels], "L")
    if (clear := image.info.get("transparency")) is not None:
        gray.putalpha(wide.point([255 * (level != clear) for level in levels], "L"))
    return gray
