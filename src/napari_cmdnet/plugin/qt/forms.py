"""Make a form's controls with magicgui, from the fields of a pydantic model.

A field's title is its row's label, its description the tooltip, and its constraints the range.
"""

from typing import Any, TypeVar

from magicgui.backends._qtpy.widgets import QBaseRangedWidget  # it has no public name
from magicgui.types import Undefined
from magicgui.widgets import create_widget
from magicgui.widgets.bases import RangedWidget
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from qtpy.QtWidgets import QCheckBox, QFormLayout, QLineEdit, QWidget

from napari_cmdnet.models.card import SOFT_MAXIMUM
from napari_cmdnet.plugin.qt.controls import Number

Control = TypeVar("Control", bound=QWidget)


class _NumberBackend(QBaseRangedWidget):
    """The adapter through which magicgui drives a `Number`."""

    _qwidget: Number

    def __init__(self, decimals: int, suffix: str, parent: QWidget | None = None) -> None:
        super().__init__(Number, parent=parent)
        self._qwidget.setDecimals(decimals)
        self._qwidget.setSuffix(suffix)


class NumberBox(RangedWidget[float]):
    """A magicgui widget type for `Number`.

    magicgui's own spin boxes read 0,5 as 5, and change when the dock is scrolled.
    """

    def __init__(self, decimals: int = 0, suffix: str = "", **options: Any) -> None:
        options["widget_type"] = _NumberBackend
        options["backend_kwargs"] = {"decimals": decimals, "suffix": suffix}
        super().__init__(**options)


class FieldRows:
    """A builder that adds rows to `layout`, each for the field of `model` that is named.

    Each method returns the row's Qt control, which starts at the field's default.
    """

    def __init__(self, model: type[BaseModel], layout: QFormLayout) -> None:
        self._fields = model.model_fields
        self._layout = layout

    def add_number(self, name: str, step: float = 1, decimals: int = 0, suffix: str = "") -> Number:
        """Add a spin box from the field's `ge` to its soft maximum, or else to its `le`."""
        field = self._fields[name]
        box: Number = self._create(
            name,
            widget_type=NumberBox,
            min=_constraint(field, "ge"),
            max=_maximum(field),
            step=step,
            decimals=decimals,
            suffix=suffix,
        )
        return self.add_control(name, box)

    def add_text(self, name: str, placeholder: str) -> QLineEdit:
        """Add a line of text that takes up to the field's `max_length` characters."""
        line: QLineEdit = self._create(name)
        line.setMaxLength(int(_constraint(self._fields[name], "max_length")))
        line.setPlaceholderText(placeholder)
        return self.add_control(name, line)

    def add_switch(self, name: str) -> QCheckBox:
        """Add a check box, which carries its own label across the whole row."""
        field = self._fields[name]
        switch: QCheckBox = self._create(name, text=field.title, tooltip=field.description)
        self._layout.addRow(switch)
        return switch

    def add_control(self, name: str, control: Control) -> Control:
        """Add a control that is already made, with the field's label and tooltip."""
        field = self._fields[name]
        control.setToolTip(field.description or "")
        self._layout.addRow(field.title, control)
        return control

    def _create(self, name: str, **options: object) -> Any:
        """Return the Qt control that magicgui makes for a field's type."""
        field = self._fields[name]
        has_value = not field.is_required() and field.default is not None
        value = field.default if has_value else Undefined
        return create_widget(value, field.annotation, name, options=options).native


def _maximum(field: FieldInfo) -> float:
    extra = field.json_schema_extra
    soft_maximum = extra.get(SOFT_MAXIMUM) if isinstance(extra, dict) else None
    if isinstance(soft_maximum, int | float):
        return soft_maximum
    return _constraint(field, "le")


def _constraint(field: FieldInfo, keyword: str) -> float:
    """Return the limit that `Field` was given under this keyword."""
    for constraint in field.metadata:
        if hasattr(constraint, keyword):
            return float(getattr(constraint, keyword))
    raise TypeError(f"The field {field.title!r} needs {keyword} to be in a form.")
