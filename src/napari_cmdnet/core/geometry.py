"""Rectangles of pixels."""

from collections.abc import Iterator
from math import ceil, floor
from typing import NamedTuple

Shape = tuple[int, int]


class Box(NamedTuple):
    """Rows `top` to `bottom` and columns `left` to `right`, the far ends excluded."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Box":
        return cls(0, 0, shape[0], shape[1])

    @property
    def shape(self) -> Shape:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    @property
    def area(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def centre(self) -> tuple[float, float]:
        return (self.top + self.bottom) / 2, (self.left + self.right) / 2

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """Where this box lies in an array that holds `outer`."""
        return self.moved(-outer.top, -outer.left).slices

    def moved(self, rows: int, columns: int) -> "Box":
        return Box(self.top + rows, self.left + columns, self.bottom + rows, self.right + columns)

    def grown(self, margin: int) -> "Box":
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def __and__(self, other: "Box") -> "Box":
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Box(top, left, max(bottom, top), max(right, left))

    def __or__(self, other: "Box") -> "Box":
        top, left = min(self.top, other.top), min(self.left, other.left)
        return Box(top, left, max(self.bottom, other.bottom), max(self.right, other.right))

    def coarser(self, factor: int) -> "Box":
        """The cells of `factor` pixels that this box touches."""
        top, left, bottom, right = self
        return Box(top // factor, left // factor, -(-bottom // factor), -(-right // factor))

    def finer(self, factor: int) -> "Box":
        return Box(*(edge * factor for edge in self))

    def tiles(self, height: int, width: int) -> Iterator["Box"]:
        """Each whole cell that this box touches, of a grid that starts at pixel (0, 0)."""
        if self.area:
            for top in range(self.top // height * height, self.bottom, height):
                for left in range(self.left // width * width, self.right, width):
                    yield Box(top, left, top + height, left + width)

    def __str__(self) -> str:
        return f"x {self.left} to {self.right}, y {self.top} to {self.bottom}"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Grid(NamedTuple):
    """The pixels on which a model works: `shape` of them, which cover the image exactly."""

    image_shape: Shape
    shape: Shape

    @property
    def step(self) -> tuple[float, float]:
        """Image pixels per grid pixel."""
        return self.image_shape[0] / self.shape[0], self.image_shape[1] / self.shape[1]

    def covering(self, box: Box) -> Box:
        """The grid pixels under a box of image pixels."""
        (y, x), (top, left, bottom, right) = self.step, box
        edges = floor(top / y), floor(left / x), ceil(bottom / y), ceil(right / x)
        return Box(*edges) & Box.of(self.shape)
