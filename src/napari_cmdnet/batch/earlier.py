"""The outputs that earlier runs have left in a batch's folder."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from napari_cmdnet.batch.planning import FORMATS
from napari_cmdnet.errors import CmdnetError
from napari_cmdnet.files import writing
from napari_cmdnet.storage.provenance import Provenance

OUTDATED = "outdated"
"""The subfolder for the results of pixels that a file no longer has."""


def outputs_named(out: Path, stem: str) -> dict[str, Provenance | None]:
    """By format, what each existing file was made from; None if no batch may replace it."""
    return {
        name: kind.provenance(path)
        for name, kind in FORMATS.items()
        if (path := output_path(out, stem, name)).exists()
    }


def runs_in(out: Path) -> Iterator[Provenance]:
    """What each output in a folder was made from. A damaged one is reported when it is needed."""
    for kind in FORMATS.values():
        for path in out.glob(f"*{kind.ending}"):
            with suppress(CmdnetError):
                if run := kind.provenance(path):
                    yield run


def output_path(out: Path, stem: str, format_name: str) -> Path:
    return out / (stem + FORMATS[format_name].ending)


def outdated(outputs: dict[str, Provenance | None], run: Provenance) -> dict[str, Provenance]:
    """Those that were made from the run's own file, when that had other pixels."""
    ours = {name: earlier for name, earlier in outputs.items() if earlier}
    # Only some formats record the image's path. The others are known by the same pixels.
    identities = {earlier.image_identity for earlier in ours.values() if _same_file(earlier, run)}
    identities.discard(run.image_identity)
    return {name: earlier for name, earlier in ours.items() if earlier.image_identity in identities}


def set_aside(path: Path, made_by: Provenance) -> None:
    """Move an outdated output to where it is kept, but neither measured nor taken for current."""
    target = path.parent / OUTDATED / made_by.digest / path.name
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():  # the same run's, from an earlier change of the image
            shutil.rmtree(target)
        path.replace(target)


def _same_file(earlier: Provenance, run: Provenance) -> bool:
    before, now = earlier.notes, run.notes
    if not (before.image_path and now.image_path) or before.channel != now.channel:
        return False
    return Path(before.image_path).resolve() == Path(now.image_path).resolve()
