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
        self.hide()

    def set_rows(self, titles: list[str]) -> None:
        """It is as tall as its rows, up to a few, and stays scrolled where it was."""
        while self.count() > len(titles):
            self.takeItem(self.count() - 1)
        for index, title in enumerate(titles):
            if line := self.item(index):
                line.setText(title)
            else:
                self.addItem(title)
        self.setVisible(self.count() > 0)
        if self.count():
            rows = min(self.count(), _MOST_ROWS + 0.5)
            self.setFixedHeight(int(rows * self.sizeHintForRow(0)) + 2 * self.frameWidth() + 4)
