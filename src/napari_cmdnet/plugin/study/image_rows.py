"""The study's images in the order in which the list shows them and the keys step through them."""

from collections.abc import Callable

from qtpy.QtCore import QAbstractListModel, QModelIndex, QObject, Qt, Signal

from napari_cmdnet.core.text import format_count
from napari_cmdnet.measurement.quality_flags import EXPLANATIONS
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.qt.controls import single_shot
from napari_cmdnet.plugin.qt.panel import escape_markup
from napari_cmdnet.study import order
from napari_cmdnet.study.records import StudyImage
from napari_cmdnet.study.study import Study

ORDERS: dict[str, Callable[[Study], list[StudyImage]]] = {
    "Worst first": order.worst_first,
    "By name": order.by_name,
    "By group": order.by_group,
}
_REFRESH_MS = 200
"""A batch changes many images a second, and each change affects the flags of the others."""


class ImageRows(QAbstractListModel):
    """A row for each image that matches the search.

    The rows keep their places while images are corrected and marked, until `arrange` is called.
    """

    refreshed = Signal()
    """The rows, or what they say, have changed."""

    def __init__(self, opened: OpenStudy, parent: QObject) -> None:
        super().__init__(parent)
        self._opened = opened
        self.images: list[StudyImage] = []
        self.flags_of: dict[StudyImage, list[str]] = {}
        self._order = next(iter(ORDERS))
        self._words: list[str] = []
        self._timer = single_shot(self, self._refresh)
        opened.opened.connect(self.arrange)
        opened.list_changed.connect(self._follow_list)
        opened.image_changed.connect(self._refresh_soon)
        self.arrange()

    def set_order(self, name: str) -> None:
        """Sort the rows in one of the `ORDERS`."""
        self._order = name
        self.arrange()

    def search(self, text: str) -> None:
        """Keep to the images that have all these words in their name, columns, state or flags."""
        self._words = text.casefold().split()
        self.arrange()

    def arrange(self) -> None:
        """Sort and filter the images as they are now."""
        study = self._opened.study
        self.beginResetModel()
        self.flags_of = order.list_flags(study) if study else {}
        self.images = list(filter(self._matches, ORDERS[self._order](study))) if study else []
        self.endResetModel()
        self.refreshed.emit()

    def describe(self, image: StudyImage) -> str:
        """Return an image's group and count, as in "adenoma · 12 glands"."""
        study = self._opened.study
        status = image.status
        count = "" if status.count is None else format_count(status.count, status.objects)
        return " · ".join(filter(None, (study.group_of(image) if study else "", count)))

    def warning(self, image: StudyImage) -> str:
        """Return why an image has failed, or else its flags."""
        return image.status.error or ", ".join(self.flags_of.get(image, ()))

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        """Count the rows."""
        return 0 if parent is not None and parent.isValid() else len(self.images)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> str | None:
        """Return a row's text for a screen reader, or its tooltip."""
        image = self.images[index.row()]
        if role == Qt.ItemDataRole.DisplayRole:
            parts = image.name, self.describe(image), image.state, self.warning(image)
            return ", ".join(filter(None, parts))
        if role == Qt.ItemDataRole.ToolTipRole:
            lines = [str(image.path), *(f"{name}: {cell}" for name, cell in image.columns.items())]
            flags = self.flags_of.get(image, ())
            lines += [EXPLANATIONS.get(flag, flag) for flag in flags]
            return escape_markup("\n".join(filter(None, (*lines, image.status.error))))
        return None

    def _matches(self, image: StudyImage) -> bool:
        if not self._words:
            return True
        parts = image.name, *image.columns.values(), image.state, self.warning(image)
        text = " ".join(parts).casefold()
        return all(word in text for word in self._words)

    def _follow_list(self) -> None:
        study = self._opened.study
        if study and self.flags_of.keys() != set(study.images):
            self.arrange()
        else:  # only a pixel size or a group, and the user keeps their place
            self._refresh_soon()

    def _refresh_soon(self, *_: object) -> None:
        if not self._timer.isActive():
            self._timer.start(_REFRESH_MS)

    def _refresh(self) -> None:
        study = self._opened.study
        if study and self.flags_of.keys() == set(
            study.images
        ):  # else they are about to be arranged
            self.flags_of = order.list_flags(study)
        if self.images:
            self.dataChanged.emit(self.index(0), self.index(len(self.images) - 1))
        self.refreshed.emit()
