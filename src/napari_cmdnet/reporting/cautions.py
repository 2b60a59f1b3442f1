"""What a reader should know before believing a comparison, as a reviewer would ask it."""

import pandas as pd

from napari_cmdnet.core.text import format_count, list_briefly
from napari_cmdnet.reporting.comparing import MANN_WHITNEY, WILCOXON
from napari_cmdnet.reporting.private_names import naming
from napari_cmdnet.reporting.rank_tests import MIN_PAIRS, MIN_UNITS
from napari_cmdnet.reporting.units import IMAGE, Units
from napari_cmdnet.reporting.wording import join_words

_MANY_CUT = 0.25
"""From this share of objects cut by the edge, the size of the field matters to their size."""
_UNLIKE_FIELDS = 1.5
_UNLIKE_PIXELS = 1.2
_SMALL_GROUP = 6
"""Under this many units, even a complete separation may not survive the correction."""


def list_cautions(units: Units, comparisons: pd.DataFrame) -> list[str]:
    """Return sentences on the design, on what is missing, and on what else may differ by group."""
    return [
        *units.notes,
        *_on_independence(units, comparisons),
        *_on_small_groups(units, comparisons),
        *_on_missing_values(units),
        *_on_models(units),
        *_on_sizes(units),
        *_on_review(units),
    ]


def _on_independence(units: Units, comparisons: pd.DataFrame) -> list[str]:
    sentences = []
    if units.unit_column == IMAGE and (comparisons["test"] != "").any():
        sentences.append(
            "Each image counts as independent. If several are of one patient or animal, the P "
            "values are too small: name the column that says whose they are."
        )
    keys = units.sizes.index.get_level_values("unit")
    shared = units.sizes["name"][keys.duplicated(keep=False)]
    if len(shared):
        count = shared.index.get_level_values("unit").nunique()
        verb = "is" if count == 1 else "are"
        advice = []
        if (comparisons["test"] == WILCOXON).any():
            advice.append("Groups that share enough of them are compared in pairs.")
        tested = comparisons[comparisons["test"] != ""]
        if tested["n_left_out"].any():
            advice.append(
                f"No test takes both paired and unpaired {units.plural}, so some comparisons "
                "leave out one kind, as their tables show."
            )
        if units.unit_column != IMAGE:
            advice.append(f"If different {units.plural} have one name, give each its own.")
        start = f"{units.count(count)} {verb} in more than one group"
        sentences.append(naming(start, shared, " ".join(advice)))
    repeats = units.table.text("label_set").nunique() > 1 and units.group_column != "label_set"
    identities = units.table.text("image_id")
    if repeats and units.rows == "images" and identities[identities != ""].duplicated().any():
        sentences.append("Some images have several sets of labels, and all of those are used.")
    return sentences


def _on_small_groups(units: Units, comparisons: pd.DataFrame) -> list[str]:
    if len(units.groups) == 1:
        return ["There is only one group, so it is described and nothing is compared."]
    sentences = []
    is_tested = comparisons["test"] != ""
    if not is_tested.all():
        pairs = comparisons[~is_tested]
        names = list_briefly(pairs["group"] + " against " + pairs["reference"])
        which = f"{len(pairs):,} of the {len(comparisons):,}" if is_tested.any() else "any of the"
        sentences.append(
            f"There are too few {units.plural} to test {which} comparisons: {names}. "
            f"A test needs {MIN_UNITS} in one group and 5 in the other, 4 in each, or "
            f"{MIN_PAIRS} pairs."
        )
    smaller = comparisons[["n_reference", "n_group"]].min(axis=1)
    if (smaller[comparisons["test"] == MANN_WHITNEY] < _SMALL_GROUP).any():
        sentences.append(
            f"With fewer than {_SMALL_GROUP} {units.plural} in a group, even a large difference "
            "may not be significant after the correction. Read its confidence interval."
        )
    return sentences


def _on_missing_values(units: Units) -> list[str]:
    """Name the measures that some units lack, since those units are seldom a random choice."""
    lacking: dict[int, list[str]] = {}
    for measure in units.measures:
        keys = units.values.index[units.values[measure.column].isna()]
        if len(keys):
            lacking.setdefault(keys.get_level_values("unit").nunique(), []).append(measure.title)
    if not lacking:
        return []
    parts = [
        f"{join_words([title.lower() for title in titles])} for {units.count(count)}"
        for count, titles in lacking.items()
    ]
    return [
        f"Some values are missing, and are left out of that measure alone: {'; '.join(parts)}. "
        f"This happens if an image has too few {units.objects}, no lumens or no pixel size."
    ]


def _on_models(units: Units) -> list[str]:
    table = units.table
    sentences = []
    # After " + " come the runs that segmented a region again, which is a kind of correction.
    models = table.text("model_sha256").str.partition(" + ")[0]
    settings = table.text("settings").str.partition(" + ")[0]
    settings = settings.str.replace(r" ?(pixel_size|precision)=\S+", "", regex=True)
    if models.nunique() > 1 and units.group_column not in ("model", "model_sha256"):
        sentences.append(
            f"The {units.objects} were not all outlined by the same model, which can itself make "
            "groups differ. The methods name each one."
        )
    elif settings[models != ""].groupby(models).nunique().max() > 1:
        sentences.append(
            "The images were not all segmented with the same thresholds, which can itself make "
            "groups differ. See the column 'settings' of the table of images."
        )
    return sentences


def _on_sizes(units: Units) -> list[str]:
    table = units.table
    groups = table.text(units.group_column)
    columns = [measure.column for measure in units.measures]
    sentences = []
    pixel_sizes = table.numbers("pixel_width_um")
    if any(column.endswith("_px") for column in columns):
        sentences.append("Sizes in pixels compare only between images of one magnification.")
    elif _ratio(pixel_sizes.groupby(groups).median()) > _UNLIKE_PIXELS:
        sentences.append(
            "The groups differ in the pixel size of their images, which may affect the outlines."
        )
    if table.text("pixel_size_source").isin(["estimate", "magnification"]).any():
        sentences.append(
            "Some pixel sizes are estimates, and not calibrated. An error of 10% in one changes "
            "areas and densities by about 20%."
        )
    cut_share = table.numbers("cut_by_edge_count").sum() / (
        table.numbers("visible_count").sum() or 1
    )
    if cut_share >= _MANY_CUT and any(column.startswith("typical_area") for column in columns):
        sentence = (
            f"The edges of the images cut {cut_share:.0%} of the {units.objects}, so their typical "
            "area understates their true size."
        )
        if _ratio(table.numbers("analysed_area_mm2").groupby(groups).median()) > _UNLIKE_FIELDS:
            sentence += " The groups' images differ in size, and larger ones give larger values."
        sentences.append(sentence)
    if cut_share >= _MANY_CUT and any(column.startswith("uncut_") for column in columns):
        sentences.append(
            f"The columns that begin with 'uncut' leave out the {cut_share:.0%} of the "
            f"{units.objects} that an edge cuts. Those are the larger ones, so these columns can "
            "put the groups in the wrong order."
        )
    return sentences


def _on_review(units: Units) -> list[str]:
    table = units.table
    sentences = []
    flags = table.text("flags")
    is_flagged = ~flags.isin(["", "NA"]) & (table.text("review") != "approved")
    if is_flagged.any():
        kinds = flags[is_flagged].str.split("; ").explode().value_counts()
        counts = ", ".join(f"{kind} in {count:,}" for kind, count in kinds.items())
        sentences.append(
            f"Quality control has flagged {format_count(int(is_flagged.sum()), 'images')} whose "
            f"outlines are not approved ({counts}). Flagged images are not left out."
        )
    if (is_partial := table.numbers("segmented_share") < 0.99).any():
        names = table.text("image")[is_partial]
        images = format_count(len(names), "images")
        sentences.append(naming(f"Only a part of {images} was segmented", names))
    return sentences


def _ratio(values: pd.Series) -> float:
    """Return how many times the largest value is the smallest, or NaN if that is unknown."""
    positive = values[values > 0]
    return float(positive.max() / positive.min())
