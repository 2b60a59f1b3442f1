"""Choose a device, without importing torch until the list is wanted."""

from typing import Any

from napari_cmdnet.plugin.controls import Choice
from napari_cmdnet.plugin.tasks import Task

_NAMES = {"auto": "Fastest available", "cpu": "CPU", "mps": "Apple GPU"}


class DevicePicker(Choice):
    def __init__(self) -> None:
        self._devices = ["auto", "cpu"]
        self._asked = False
        super().__init__(*map(_name, self._devices))

    @property
    def device(self) -> str:
        return self._devices[self.currentIndex()]

    def showEvent(self, event: Any) -> None:
        super().showEvent(event)
        if not self._asked:
            self._asked = True
            Task(self, _find_devices, self._found, lambda error: None)

    def _found(self, devices: list[str]) -> None:
        current, self._devices = self.device, ["auto", *devices]
        self.offer([_name(device) for device in self._devices], self._devices.index(current))


def _find_devices(task: Task) -> list[str]:
    from napari_cmdnet.inference.devices import available_devices

    return available_devices()


def _name(device: str) -> str:
    return _NAMES.get(device, f"GPU ({device})")
