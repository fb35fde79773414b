"""An image in a prompt, and how its model takes images. Uses only the standard library."""

import math
from dataclasses import dataclass

_LONGEST_EDGE = 4096


@dataclass(frozen=True, slots=True)
class Image:
    # The file, as the caller gave it.
    data: bytes
    # In the prompt, from its first placeholder token to its last. Other tokens lie between.
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class Vision:
    """How a model sees an image: as square tiles and then whole, like SmolVLM and Idefics 3."""

    # Each stands for one vector of a tile.
    token_id: int
    tokens_per_tile: int
    # In pixels: what an image's longer side is scaled to, and the side of a tile.
    longest_edge: int
    tile_edge: int
    is_split: bool

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of tiles. Both are 0 if the whole image fits in one."""
        ratio, longer = width / height, min(self.longest_edge, _LONGEST_EDGE)
        shorter = int(longer / ratio if width >= height else longer * ratio)
        few, many = (math.ceil(max(1, n + n % 2) / self.tile_edge) for n in (shorter, longer))
        if not self.is_split or many == 1:
            return 0, 0
        return (few, many) if width >= height else (many, few)

    def tokens(self, width: int, height: int) -> int:
        """How many times `token_id` stands in the prompt for the image."""
        return (math.prod(self.grid(width, height)) + 1) * self.tokens_per_tile
