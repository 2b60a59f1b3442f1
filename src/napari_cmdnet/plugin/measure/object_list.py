"""The table of objects with its filter, its gallery and the buttons that act on the selection."""

from collections.abc import Callable

from qtpy.QtCore import Qt
from qtpy.QtGui import QKeyEvent, QKeySequence
from qtpy.QtWidgets import QDockWidget, QSizePolicy, QWidget

from napari_cmdnet.core.text import format_count
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.measure.bulk_edits import BulkEdits
from napari_cmdnet.plugin.measure.filtering import FilterControls
from napari_cmdnet.plugin.measure.gallery import Gallery
from napari_cmdnet.plugin.measure.live import LiveMeasurement
from napari_cmdnet.plugin.measure.table import Columns, ObjectTable
from napari_cmdnet.plugin.napari_compat import main_window
from napari_cmdnet.plugin.qt.controls import Hint, button, row, vbox
from napari_cmdnet.plugin.qt.keys import with_native_keys

APPROVE_KEY = "Y"
"""The same as in Correct."""


class ObjectList(QWidget):
    """What the user narrows down, looks through, and deletes or approves from.

    Args:
        live: The measurements.
        edits: Carries out what the buttons ask for.
        on_key: Gets the text of any other key in the table, and returns whether it has used it.
    """

    def __init__(
        self, live: LiveMeasurement, edits: BulkEdits, on_key: Callable[[str], bool]
    ) -> None:
        super().__init__()
        self._live = live
        self._edits = edits
        self._on_other_key = on_key
        self._columns: Columns = {}
        self._gallery_dock: QDockWidget | None = None
        self.gallery: Gallery | None = None
        """None until it is first shown."""
        self.filter = FilterControls()
        self.table = ObjectTable(self._use_key)
        self.count = Hint(lines=2)
        self.gallery_button = button("Gallery", self._toggle_gallery, "Show each row as a picture")
        self.gallery_button.setCheckable(True)
        self.select_button = button(
            "Select all", self._select_all, with_native_keys("All listed rows (Ctrl+A)")
        )
        self.approve_button = button(
            "Approve", self._approve, f"The selected outlines are right ({APPROVE_KEY})"
        )
        self.delete_button = button("Delete", self._delete, "Remove the selected objects (Del)")
        self.undo_button = button("Undo", edits.undo)
        above = self.filter.and_button, self.filter.clear_button, self.gallery_button
        below = self.select_button, self.approve_button, self.delete_button, self.undo_button
        for control in (*above, *below):
            control.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        layout = vbox(self.filter, row(*above), self.table, row(*below), self.count, parent=self)
        layout.setSpacing(4)
        self.filter.changed.connect(self._filter_changed)
        self.table.selection_changed.connect(self._show_counts)
        live.sessions.changed.connect(self._show_history)

    def show_columns(self, columns: Columns) -> None:
        """List the objects of the latest measurements that pass the filter."""
        self._columns = columns
        self.filter.show_columns(columns)
        self.table.show_columns(columns, self.filter.test(columns))
        if self.gallery:
            self.gallery.show_layer(self._live.shown)
        self._show_counts()
        self._show_history()

    def set_on_show(self, is_on_show: bool) -> None:
        """Take the gallery away while the table is out of sight, and bring it back with it."""
        if self._gallery_dock:
            self._gallery_dock.setVisible(is_on_show and self.gallery_button.isChecked())

    def _filter_changed(self) -> None:
        self.table.show_columns(self._columns, self.filter.test(self._columns))
        self.table.scrollToTop()
        self._show_counts()

    def _toggle_gallery(self) -> None:
        """Show or hide the gallery, in a dock under the image that the user can enlarge."""
        if self._gallery_dock is None:
            window = main_window(self._live.workspace.viewer)
            assert window is not None
            self.gallery = Gallery(
                self.table, Display.of(self._live.workspace).outlines.class_colours
            )
            self.gallery.show_layer(self._live.shown)
            dock = QDockWidget("Gallery", window)
            dock.setObjectName("CMD-Net gallery")
            dock.setTitleBarWidget(QWidget())  # the button closes it, and so always knows
            dock.setWidget(self.gallery)
            # It lies under the image only, or it would take the room of the table's buttons.
            window.setCorner(Qt.Corner.BottomLeftCorner, Qt.DockWidgetArea.LeftDockWidgetArea)
            window.setCorner(Qt.Corner.BottomRightCorner, Qt.DockWidgetArea.RightDockWidgetArea)
            window.addDockWidget(Qt.DockWidgetArea.BottomDockWidgetArea, dock)
            window.resizeDocks([dock], [self.gallery.sizeHint().height()], Qt.Orientation.Vertical)
            self.destroyed.connect(dock.deleteLater)
            self._gallery_dock = dock
        self._gallery_dock.setVisible(self.gallery_button.isChecked())

    def _select_all(self) -> None:
        self.table.selectAll()
        self.table.setFocus()

    def _approve(self) -> None:
        self._edits.approve(self.table.selected)

    def _delete(self) -> None:
        self._edits.delete(self.table.selected)

    def _use_key(self, event: QKeyEvent) -> bool:
        """Act on a key in the table or the gallery, and return whether it has a meaning.

        After a single row the next is selected, so that the hands need not leave the keys.
        """
        text = event.text().upper()
        if event.matches(QKeySequence.StandardKey.Undo):
            self._edits.undo()
        elif event.matches(QKeySequence.StandardKey.Redo):
            self._edits.redo()
        elif text == APPROVE_KEY:
            self._approve()
            self.table.step_past_single_row()
        elif event.key() in (Qt.Key.Key_Delete, Qt.Key.Key_Backspace):
            self._delete()
            self.table.step_past_single_row()
        else:
            return self._on_other_key(text)
        return True

    def _show_counts(self) -> None:
        shown = self._live.shown
        selected = self.table.selected_count
        listed = len(self.table.labels)
        text = ""
        if shown and self._columns:
            total = format_count(len(self._columns["label"]), shown.objects)
            text = f"{selected:,} of {total} selected."
            if conditions := self.filter.conditions:
                wanted = " and ".join(map(str, conditions))
                text = f"{listed:,} of {total} listed: {wanted}. Of those, {selected:,} selected."
        self.count.show_message(text)
        self.select_button.setEnabled(listed > 0)
        self.approve_button.setEnabled(selected > 0)
        self.delete_button.setEnabled(selected > 0)

    def _show_history(self, *_: object) -> None:
        session = self._live.session
        name = session.corrections.undo_name if session else None
        self.undo_button.setEnabled(name is not None)
        self.undo_button.setToolTip(with_native_keys(f"{name} (Ctrl+Z)") if name else "")
