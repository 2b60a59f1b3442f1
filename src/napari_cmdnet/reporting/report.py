"""Compare the groups in a table of images, and write tables, plots, methods and a page."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.formats.csv import table_bytes
from napari_cmdnet.formats.sample_sheet import read_manifest
from napari_cmdnet.models.model import Model, load_model
from napari_cmdnet.reporting.cautions import list_cautions
from napari_cmdnet.reporting.comparing import compare_groups, describe_groups, list_units
from napari_cmdnet.reporting.folder import METHODS, PAGE, TABLES, check_folder, write_files
from napari_cmdnet.reporting.methods import Background, Methods, write_methods
from napari_cmdnet.reporting.page import render_page
from napari_cmdnet.reporting.private_names import without_names
from napari_cmdnet.reporting.reading import REGION, Source, read_table
from napari_cmdnet.reporting.units import Units, make_units
from napari_cmdnet.reporting.wording import summarise

PathLike = str | os.PathLike[str]

_ALL_PLOTS = "all_measures"
_MAX_STEM_LENGTH = 60


class Report:
    """The comparison of a study's groups, as `report` returns it. `str` gives its outcome.

    Attributes:
        comparisons: A table with a row for each measure and pair of groups: the difference with
            its 95% confidence interval, the P value and the adjusted P value.
        page: The path of report.html, or None if it has not been saved.
        warnings: Sentences on the making of its files, such as that an edited one was kept.
    """

    def __init__(self, units: Units, reference: str | None, background: Background) -> None:
        self._units = units
        self._background = background
        self.comparisons = compare_groups(units, reference)
        self.page: Path | None = None
        self.warnings: list[str] = []

    @cached_property
    def groups(self) -> pd.DataFrame:
        """A table with a row for each measure in each group: its median, quartiles and mean."""
        return describe_groups(self._units)

    @cached_property
    def units(self) -> pd.DataFrame:
        """A table with a row for each patient or image, which has the values that are compared."""
        return list_units(self._units)

    @cached_property
    def notes(self) -> list[str]:
        """Sentences on what is left out, and on what else could explain a difference."""
        return [*self._background.notes, *list_cautions(self._units, self.comparisons)]

    @property
    def methods(self) -> str:
        """The methods for a paper, with their references, in Markdown."""
        return self._methods.to_markdown()

    @cached_property
    def _methods(self) -> Methods:
        return write_methods(self._units, self.comparisons, self._background)

    def save(self, out: PathLike, monitor: Monitor | None = None) -> Path:
        """Write the tables, plots, methods and page into a folder, and return the page's path.

        An earlier report there is replaced, but any of its files that you have edited is kept.
        """
        from napari_cmdnet.reporting.plots import Picture, draw_measures  # slow to import

        out = Path(out).expanduser().absolute()
        monitor = monitor or Monitor()
        check_folder(out)
        units = self._units
        measures = units.measures
        wanted = {
            f"{number}_{measure.column[:_MAX_STEM_LENGTH]}": [measure]
            for number, measure in enumerate(measures, 1)
        }
        if len(measures) > 1:
            wanted[_ALL_PLOTS] = measures
        pictures: list[Picture] = []
        files = {}
        for stem, shown in wanted.items():
            monitor.update(len(pictures) / (2 * len(measures)))
            picture = draw_measures(units, self.comparisons, shown)
            pictures.append(picture)
            files[f"plots/{stem}.svg"] = picture.svg
            files[f"plots/{stem}.png"] = picture.png
        tables = (self.groups, self.comparisons, self.units)
        files |= {name: table_bytes(table) for name, table in zip(TABLES, tables, strict=True)}
        svgs = {measure: picture.svg for measure, picture in zip(measures, pictures, strict=False)}
        notes = [without_names(note) for note in self.notes]
        page = render_page(
            self._title(), units, self.groups, self.comparisons, notes, self._methods, svgs
        )
        files[METHODS] = self.methods.encode(errors="replace")
        files[PAGE] = page.encode(errors="replace")

        monitor.update(1)
        self.warnings += write_files(out, files)
        if any(picture.lacks_letters for picture in pictures):
            self.warnings.append(
                "No installed font has all the letters of the groups' names, so the PNG plots "
                "show boxes for some. The SVG plots have them."
            )
        self.page = out / PAGE
        return self.page

    def _title(self) -> str:
        column = self._units.group_column.removeprefix("manifest_").replace("_", " ")
        subject = f"{self._units.objects.capitalize()} by {column}"
        return f"{self._background.title}: {subject}" if self._background.title else subject

    def __str__(self) -> str:
        return summarise(self._units, self.comparisons)

    def __repr__(self) -> str:
        return f"<Report: {self}>"


def report(
    tables: Source,
    group: str,
    unit: str | None = None,
    out: PathLike | None = None,
    *,
    reference: str | None = None,
    order: Sequence[str] = (),
    measures: Sequence[str] = (),
    objects: str | None = None,
    manifest: PathLike | None = None,
    model: PathLike | Model | None = None,
    monitor: Monitor | None = None,
) -> Report:
    """Compare groups of patients, or of images, with effect sizes and corrected P values.

    Args:
        tables: What `measure` returns, the folder that it was saved in, or its table of images as
            a file or a `DataFrame`.
        group: The column that says which group each image is in. "region" compares the named
            regions of the images.
        unit: The column that says which patient or animal each image is of. By default it is a
            column with such a name as "patient" or "mouse", and without one each image is a unit.
        out: A folder for the tables, plots, methods and report.html. By default none are written.
        reference: Compare each group only with this one. By default, all pairs are compared.
        order: The groups in the order in which to show them. Any others follow.
        measures: The columns to compare, in place of the usual ones.
        objects: The kind of object, if the table has several. By default, the glands.
        manifest: A CSV file with more columns for each image, if the table lacks the groups.
        model: The file of your own model, if one made the outlines, for the methods.
        monitor: For progress and cancelling.
    """
    sheet = read_manifest(Path(manifest)) if manifest else None
    table = read_table(tables) if sheet and REGION in sheet.columns else read_table(tables, group)
    mismatches: list[str] = []
    if sheet:
        table, mismatches = table.with_manifest(sheet)
    background = Background(models=[load_model(model)] if model else [], notes=mismatches)
    measures = [measures] if isinstance(measures, str) else measures
    order = [order] if isinstance(order, str) else [str(name) for name in order]
    units = make_units(table, group, unit, measures, order, objects)
    result = Report(units, reference, background)
    if out is not None:
        result.save(out, monitor)
    return result
