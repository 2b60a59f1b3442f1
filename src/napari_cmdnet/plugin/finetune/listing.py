"""A short list that fits the dock."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QListWidget

_MOST_ROWS = 5


class ShortList(QListWidget):
    def __init__(self) -> None:
        super().__init__()
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setUniformItemSizes(True)
        self.fit()

    def fit(self) -> None:
        """As tall as its rows, up to a few, and hidden while it has none."""
        self.setVisible(self.count() > 0)
        if self.count():
            rows = min(self.count(), _MOST_ROWS + 0.5)
            self.setFixedHeight(int(rows * self.sizeHintForRow(0)) + 2 * self.frameWidth() + 4)
