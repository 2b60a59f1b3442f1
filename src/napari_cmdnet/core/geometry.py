"""Rectangles of pixels, and the grid on which a model sees an image."""

from collections.abc import Iterator
from math import ceil, floor
from typing import NamedTuple

Shape = tuple[int, int]
"""Height and width, in pixels."""


class Box(NamedTuple):
    """A rectangle of rows `top` to `bottom` and columns `left` to `right`, far ends excluded.

    The order is that of scikit-image's `bbox`. `a & b` is the intersection of two boxes, and
    `a | b` the smallest box that holds both.
    """

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> "Box":
        """Return the box that covers an array whose first two axes are rows and columns."""
        return cls(0, 0, shape[0], shape[1])

    @property
    def shape(self) -> Shape:
        """The height and width, which are never negative."""
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    @property
    def area(self) -> int:
        """The number of pixels, which is zero for an empty box."""
        return self.shape[0] * self.shape[1]

    @property
    def centre(self) -> tuple[float, float]:
        """The middle as (row, column), where pixel i spans i to i + 1."""
        return (self.top + self.bottom) / 2, (self.left + self.right) / 2

    @property
    def slices(self) -> tuple[slice, slice]:
        """The index of this box in an array that starts at pixel (0, 0)."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """Return the index of this box in an array that holds the pixels of `outer`."""
        return self.moved(-outer.top, -outer.left).slices

    def moved(self, rows: int, columns: int) -> "Box":
        """Return this box translated down by `rows` and right by `columns`."""
        return Box(self.top + rows, self.left + columns, self.bottom + rows, self.right + columns)

    def expanded(self, margin: int) -> "Box":
        """Return this box with `margin` more pixels on each side."""
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def __and__(self, other: "Box") -> "Box":
        top = max(self.top, other.top)
        left = max(self.left, other.left)
        bottom = min(self.bottom, other.bottom)
        right = min(self.right, other.right)
        return Box(top, left, max(bottom, top), max(right, left))

    def __or__(self, other: "Box") -> "Box":
        top = min(self.top, other.top)
        left = min(self.left, other.left)
        bottom = max(self.bottom, other.bottom)
        right = max(self.right, other.right)
        return Box(top, left, bottom, right)

    def coarser(self, factor: int) -> "Box":
        """Return this box in an image that is downscaled by `factor`, rounded outwards."""
        top, left, bottom, right = self
        return Box(top // factor, left // factor, -(-bottom // factor), -(-right // factor))

    def finer(self, factor: int) -> "Box":
        """Return this box in an image that is upscaled by `factor`."""
        return Box(*(edge * factor for edge in self))

    def tiles(self, height: int, width: int) -> Iterator["Box"]:
        """Yield each tile that this box touches, of a tiling that starts at pixel (0, 0).

        Tiles come in raster order and are whole: `tile & box` clips one.
        """
        if self.area:
            for top in range(self.top // height * height, self.bottom, height):
                for left in range(self.left // width * width, self.right, width):
                    yield Box(top, left, top + height, left + width)

    def __str__(self) -> str:
        return f"x {self.left} to {self.right}, y {self.top} to {self.bottom}"


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


class Grid(NamedTuple):
    """The pixels on which a model works: `shape` of them, which cover the image exactly."""

    image_shape: Shape
    shape: Shape

    @property
    def step(self) -> tuple[float, float]:
        """The number of image pixels per grid pixel, along y and x."""
        return self.image_shape[0] / self.shape[0], self.image_shape[1] / self.shape[1]

    def covering(self, box: Box) -> Box:
        """Convert a box of image pixels to the box of grid pixels that covers it."""
        step_y, step_x = self.step
        top, left, bottom, right = box
        on_grid = Box(
            top=floor(top / step_y),
            left=floor(left / step_x),
            bottom=ceil(bottom / step_y),
            right=ceil(right / step_x),
        )
        return on_grid & Box.from_shape(self.shape)
