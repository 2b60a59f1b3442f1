"""Read the thumbnails of the rows that are in view, in the background."""

from collections import deque

from qtpy.QtCore import QObject, Signal
from qtpy.QtGui import QImage

from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.study.records import StudyImage

_MAX_KEPT = 64
_MAX_WAITING = 32
"""More rows than fit on a screen. Those that were scrolled past are forgotten."""


class Thumbnails(QObject):
    """The most recently read thumbnails of the open study."""

    arrived = Signal()

    def __init__(self, opened: OpenStudy, parent: QObject) -> None:
        super().__init__(parent)
        self._opened = opened
        self._kept: dict[StudyImage, tuple[int, QImage]] = {}
        """Each with the `measured_at` of its image when it was read."""
        self._waiting: deque[StudyImage] = deque(maxlen=_MAX_WAITING)
        self._reading: StudyImage | None = None
        opened.opened.connect(self._forget)

    def get(self, image: StudyImage) -> QImage:
        """Return an image's thumbnail. Until `arrived`, it may be an older or an empty one."""
        measured_at, picture = self._kept.get(image, (None, QImage()))
        is_asked_for = image in self._waiting or image is self._reading
        if measured_at != image.status.measured_at and not is_asked_for:
            self._waiting.append(image)
            self._read_next()
        return picture

    def _read_next(self) -> None:
        study = self._opened.study
        if self._reading or not self._waiting or study is None:
            return
        image = self._waiting.popleft()
        measured_at = image.status.measured_at

        def read(task: Task) -> QImage:
            path = study.thumbnail(image)
            return QImage(str(path)) if path else QImage()

        def keep(picture: QImage) -> None:
            self._reading = None
            self._kept.pop(image, None)
            self._kept[image] = measured_at, picture
            if len(self._kept) > _MAX_KEPT:
                del self._kept[next(iter(self._kept))]
            self.arrived.emit()
            self._read_next()

        self._reading = image
        Task(self, read, keep, lambda error: keep(QImage()))

    def _forget(self) -> None:
        self._kept.clear()
        self._waiting.clear()
