"""Give objects a class with a button or a key. It is saved and undone like any correction."""

from collections.abc import Callable
from functools import partial

from qtpy.QtWidgets import QGridLayout, QLineEdit, QPushButton, QSizePolicy, QVBoxLayout, QWidget

from napari_cmdnet.plugin.controls import button

NO_CLASS_KEY = "0"
KEYS = ("J", "K", "U", "Q", "8", "9")
"""Those that neither napari's layers nor the Correct widget use."""
_MOST_BUTTONS = 11


class ClassButtons(QWidget):
    def __init__(self, give: Callable[[str], object]) -> None:
        super().__init__()
        self._give = give
        self.names: list[str] = []
        self.buttons: dict[str, QPushButton] = {}
        self.new_name = QLineEdit()
        self.new_name.setPlaceholderText("Another class, then Enter")
        self.new_name.setMaxLength(100)
        self.new_name.returnPressed.connect(self._add_typed)
        self._grid = QGridLayout()
        self._grid.setSpacing(4)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addLayout(self._grid)
        layout.addWidget(self.new_name)
        self._add_button("", "no class", NO_CLASS_KEY)
        self.offer(["normal", "tumour"])

    def class_of(self, key: str) -> str | None:
        return "" if key == NO_CLASS_KEY else dict(zip(KEYS, self.names, strict=False)).get(key)

    def offer(self, names: list[str]) -> None:
        """A class keeps its key for as long as the widget is open."""
        for name in names:
            if name and name not in self.names and len(self.names) < _MOST_BUTTONS:
                self._add_button(name, name, "".join(KEYS[len(self.names) :][:1]))
                self.names.append(name)

    def _add_button(self, name: str, text: str, key: str) -> None:
        short = (text if len(text) <= 9 else f"{text[:8]}…").replace("&", "&&")
        tip = "For the selected rows. The key also acts on the object under the pointer."
        control = button(f"{short} ({key})" if key else short, partial(self._give, name), tip)
        control.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self._grid.addWidget(control, *divmod(len(self.buttons), 3))
        self.buttons[name] = control

    def _add_typed(self) -> None:
        if name := self.new_name.text().strip():
            self.new_name.clear()
            self.offer([name])
            self._give(name)
