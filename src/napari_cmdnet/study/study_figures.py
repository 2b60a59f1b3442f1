"""Save a figure of every image of a study, a project or a folder of results."""

import os
import re
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from napari_cmdnet.batch.output_names import unique_stems
from napari_cmdnet.core.errors import Cancelled, CmdnetError, InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.figures.colouring import class_colours, colour_by_class
from napari_cmdnet.figures.drawing import write_figure
from napari_cmdnet.figures.options import FIGURES_FOLDER, FigureOptions, format_of
from napari_cmdnet.formats.datasets import fold_name
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.opening import SCENE_ENDING
from napari_cmdnet.inference.segmentation import PLANE_ENDING
from napari_cmdnet.labels.plane import strip_import_digest
from napari_cmdnet.measurement.cohort import Cohort
from napari_cmdnet.measurement.specimen import Specimen
from napari_cmdnet.study.records import holds_study
from napari_cmdnet.study.study import Study

PathLike = str | os.PathLike[str]


@dataclass
class SavedFigures:
    """What came of saving a figure of every image."""

    folder: Path
    paths: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """A sentence for each image that has labels, but no figure."""


def save_figures(
    source: Study | PathLike,
    out: PathLike | None = None,
    *,
    format: str = "png",
    width: float = FigureOptions.width,
    dpi: int = FigureOptions.dpi,
    show: str = "outline",
    rate_field: bool = False,
    legend: bool = True,
    scale_bar: bool = True,
    images: PathLike | None = None,
    project: PathLike | None = None,
    monitor: Monitor | None = None,
) -> list[Path]:
    """Save a figure of every segmented image, with its corrections, and return their paths.

    An image that cannot be drawn gives a warning, and does not stop the others.

    Args:
        source: A study, or the path of a study, a project, a folder of results or one result.
        out: The folder to write to. By default, the folder `figures` in a study.
        format: "png", "tif", "pdf" or "svg".
        width: Of each figure, in mm.
        dpi: Their resolution, in pixels per inch.
        show: How to draw the objects: "outline", "fill" or "none".
        rate_field: Lay the rate field over the tissue.
        legend: Say under each image what the colours mean.
        scale_bar: Draw one, if the pixel size is known.
        images: For a folder of results: the folder that has the images now, if they have moved.
        project: For a folder of results: where its corrections are. By default, the user's project.
        monitor: For progress and cancelling.
    """
    options = FigureOptions(width, dpi, show, rate_field, legend, scale_bar)
    saved = write_figures(source, out, format, options, images, project, monitor=monitor)
    for sentence in saved.failures + saved.warnings:
        warnings.warn(sentence, stacklevel=2)
    return saved.paths


def write_figures(
    source: Study | PathLike,
    out: PathLike | None,
    kind: str,
    options: FigureOptions,
    images: PathLike | None = None,
    project: PathLike | None = None,
    class_names: tuple[str, ...] = (),
    monitor: Monitor | None = None,
) -> SavedFigures:
    """Do the work of `save_figures`. `class_names` get the first colours, in their order."""
    monitor = monitor or Monitor()
    suffix = "." + kind.lower().removeprefix(".")
    format_of(Path(f"figure{suffix}"))
    if not isinstance(source, Study | str | os.PathLike):
        raise InputError("Give a study or a folder. For one result in memory, use save_figure.")
    if not isinstance(source, Study) and holds_study(Path(source).expanduser()):
        source = Study.open(source)
    sizes: dict[Path, PixelSize | None] = {}
    if isinstance(source, Study):
        if images or project:
            raise InputError("A study knows where its images and corrections are, so give neither.")
        out = out or source.path / FIGURES_FOLDER
        cohort = source.cohort(lumens=False)
        sizes = {image.path: image.pixel_size for image in source.images}
    elif out is None:
        raise InputError("Give a folder for the figures.")
    else:
        in_project = Path(project) if project else None
        moved_to = Path(images) if images else None
        cohort = Cohort.at(Path(source), in_project, moved_to, read_regions=False, lumens=False)

    saved = SavedFigures(Path(out).expanduser().resolve())
    if any(path.is_absolute() and path.parent == saved.folder for path in cohort.image_paths):
        raise InputError(
            f"{saved.folder} holds the images, and figures there would be taken for more of them. "
            "Choose another folder."
        )
    paths = list(dict.fromkeys(cohort.image_paths))
    stems = {path: own[0] for path, own in zip(paths, unique_stems(paths), strict=True)}
    names = dict.fromkeys(class_names)
    uses: Counter[str] = Counter()
    for done, member in enumerate(cohort.members):
        part = monitor.part(done / len(cohort.members), 1 / len(cohort.members))
        part.update(0)
        try:
            for specimen in cohort.open(member):
                specimen = specimen.with_pixel_size(sizes.get(member.image), "manifest")
                objects = strip_import_digest(specimen.objects)
                stem = _name_figure(stems[member.image], specimen, objects, uses)
                path = saved.folder / f"{stem}{suffix}"
                names |= dict.fromkeys(sorted(set(specimen.classes.values())))
                colours = colour_by_class(specimen.classes, objects, class_colours(names))
                saved.warnings += write_figure(specimen, path, options, None, colours, part)
                saved.paths.append(path)
        except Cancelled:
            raise
        except CmdnetError as error:
            saved.failures.append(f"{member.name} has no figure. {error}")
    saved.failures += [failure.reason for failure in cohort.failures]
    saved.warnings += cohort.sorted_warnings()
    if not saved.paths:
        raise InputError([*saved.failures, *saved.warnings, "There is nothing to draw."][0])
    return saved


def _name_figure(stem: str, specimen: Specimen, objects: str, uses: Counter[str]) -> str:
    """Return a name such as "biopsy_scene2_glands", which no earlier figure of this run has."""
    if specimen.scene:
        stem += SCENE_ENDING.format(specimen.scene)
    if specimen.index:
        stem += PLANE_ENDING.format("-".join(map(str, specimen.index)))
    stem += "_" + re.sub(r"\W", "_", objects)[:20]
    uses[fold_name(stem)] += 1
    number = uses[fold_name(stem)]
    return stem if number == 1 else f"{stem}_{number}"
