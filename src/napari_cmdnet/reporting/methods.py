"""Write the methods of a paper from what the tables record of how they were made."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

import pandas as pd

from napari_cmdnet.core.text import format_count
from napari_cmdnet.models.card import Card
from napari_cmdnet.models.model import Model, bundled_names, load_model
from napari_cmdnet.reporting import citations
from napari_cmdnet.reporting.citations import Work
from napari_cmdnet.reporting.comparing import MANN_WHITNEY, WILCOXON
from napari_cmdnet.reporting.rank_tests import ALPHA, MIN_PAIRS
from napari_cmdnet.reporting.units import IMAGE, Units
from napari_cmdnet.reporting.wording import describe_plots, join_words

_DIGEST_LENGTH = 8
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$]")
_LUMEN_COLUMNS = ("lumen", "epithelium")
_PIXEL_SIZE_SOURCES = {
    "file": "read from the image files",
    "estimate": "estimated",
    "magnification": "assumed from the magnification",
}
_SETTINGS = {
    "object_threshold": "outline threshold",
    "core_threshold": "detection threshold",
    "contour_threshold": "splitting threshold",
    "min_core_area": "smallest middle",
    "min_area": "smallest object",
    "fill_holes": "filling of holes",
    "smoothing": "smoothing",
    "vetting": "removal of low-confidence objects",
}
_SWITCHES = {"true": "on", "false": "off"}


@dataclass(frozen=True)
class Background:
    """What a study knows of itself that its tables do not say."""

    title: str = ""
    models: Sequence[Model] = ()
    """Those that may have been used, apart from the bundled ones."""
    review: Sequence[str] = ()
    """Sentences for the methods, on how the outlines were checked."""
    references: Sequence[str] = ()
    """The works that those sentences cite."""
    notes: Sequence[str] = ()
    """Cautions, such as that images are missing from the tables."""


@dataclass(frozen=True)
class Methods:
    """The methods as plain text."""

    paragraphs: dict[str, str]
    """By their heading."""
    references: list[str]
    legend: str
    """For the plots."""

    def to_markdown(self) -> str:
        """Return the text of methods.md, in which users' names cannot act as markup."""
        blocks = ["# Methods"]
        blocks += [f"**{title}.** {_escape(text)}" for title, text in self.paragraphs.items()]
        blocks += ["## Legend of the plots", _escape(self.legend)]
        blocks += ["## References", "\n".join(f"- {_escape(one)}" for one in self.references)]
        return "\n\n".join(blocks) + "\n"


def write_methods(units: Units, comparisons: pd.DataFrame, background: Background) -> Methods:
    """Describe the images, how they were segmented and measured, and the statistics."""
    writer = _Writer(units, background)
    paragraphs = {
        "Images": writer.images(),
        "Segmentation": [*writer.segmentation(), *writer.review(), *background.review],
        "Measurements": writer.measurements(),
        "Statistics": writer.statistics(comparisons),
    }
    return Methods(
        paragraphs={title: " ".join(text) for title, text in paragraphs.items() if text},
        references=sorted({*writer.references, *background.references}, key=str.casefold),
        legend=describe_plots(units, comparisons),
    )


class _Writer:
    """The sentences of each paragraph, and the works that they have cited so far.

    What the tables do not say is left out, or marked in capitals for the author to fill in.
    """

    def __init__(self, units: Units, background: Background) -> None:
        self.units = units
        self.table = units.table
        self.references: list[str] = []
        self._other_models = background.models

    def images(self) -> list[str]:
        units = self.units
        source = format_count(len(self.table), units.rows)
        if units.unit_column != IMAGE or units.total != len(self.table):
            source += f" from {units.count(units.total)}"
        sizes = [f"{name} ({units.count(len(units.sizes.loc[name]))})" for name in units.groups]
        groups = format_count(len(units.groups), "groups")
        sentences = [f"The analysis comprised {source} in {groups}: {join_words(sizes)}."]
        pixel_sizes = self.table.numbers("pixel_width_um")
        if pixel_sizes.notna().any():
            extremes = dict.fromkeys(f"{size:.3g}" for size in pixel_sizes.agg(["min", "max"]))
            sources = self.table.text("pixel_size_source")[pixel_sizes.notna()].unique()
            how = {
                _PIXEL_SIZE_SOURCES.get(one, "supplied by the authors") for one in sources if one
            }
            origin = f" ({' or '.join(sorted(how))})" if how else ""
            sentences.append(f"The pixel size was {' to '.join(extremes)} µm{origin}.")
        if "pixel_width_um" in self.table and (unknown := int(pixel_sizes.isna().sum())):
            sentences.append(f"The pixel size of {format_count(unknown, units.rows)} was unknown.")
        return sentences

    def segmentation(self) -> list[str]:
        table = self.table
        objects = self.units.objects
        if "model_sha256" not in table:
            return [f"THE TABLE DOES NOT SAY HOW THE {objects.upper()} WERE OUTLINED."]
        software = join_words(sorted(filter(None, table.text("software").unique())))
        sentences = [
            f"The {objects} were analysed with {software or 'napari-cmdnet'}, a plugin for napari "
            f"{self._cite(citations.NAPARI)}."
        ]
        # After " + " come the runs that segmented a region again.
        columns = {name: table.text(name) for name in ("model", "model_sha256", "settings")}
        runs = pd.DataFrame(
            {name: cells.str.partition(" + ")[0] for name, cells in columns.items()}
        )
        for (name, digest), rows in runs.groupby(["model", "model_sha256"], sort=False):
            who = "They were"
            if len(rows) < len(runs):
                who = f"In {format_count(len(rows), self.units.rows)} they were"
            if not name:
                sentences.append(f"{who} drawn or imported (SAY HOW).")
                continue
            card = self._find_card(str(digest))
            sentences.append(f"{who} outlined by {self._describe_model(name, digest, card)}.")
            sentences += _describe_settings(rows["settings"], card)
        if again := int(columns["settings"].str.contains(" + ", regex=False).sum()):
            rows_text = format_count(again, self.units.rows)
            sentences.append(f"Parts of {rows_text} were segmented again with other settings.")
        return sentences

    def review(self) -> list[str]:
        if "review" not in self.table:
            return []
        counts = self.table.text("review").value_counts()
        approved = int(counts.get("approved", 0))
        edited = int(counts.get("partly reviewed", 0))
        if not approved and not edited:
            return [f"No outline of the {self.units.objects} was corrected by hand."]
        parts = {
            "all outlines were approved by eye, after any corrections,": approved,
            "some outlines were corrected, approved or classed by hand": edited,
            "the outlines were left unchanged": len(self.table) - approved - edited,
        }
        clauses = [f"{what} in {count:,}" for what, count in parts.items() if count]
        total = format_count(len(self.table), self.units.rows)
        return [f"Of the {total}, {join_words(clauses)}."]

    def measurements(self) -> list[str]:
        measures = self.units.measures
        sentences = []
        uses_lumens = any(word in one.column for one in measures for word in _LUMEN_COLUMNS)
        if uses_lumens and (self.table.text("lumen_source") == "found").any():
            datasets = self._name_datasets(citations.LUMEN_DATASETS)
            sentences.append(f"Lumens were found by the plugin's network, trained on {datasets}.")
        if any(one.column.startswith("nucle") for one in measures):
            for entry in filter(None, self.table.text("nuclei_model").unique()):
                name, _, digest = entry.rpartition(" ")
                model = self._describe_model(name, digest, self._find_card(digest))
                sentences.append(f"Nuclei were found by {model}.")
        for measure in measures:
            definition = measure.definition or f"the column '{measure.column}' (DEFINE IT)"
            sentences.append(f"The {measure.title.lower()} was {definition}.")
        return sentences

    def statistics(self, comparisons: pd.DataFrame) -> list[str]:
        units = self.units
        sentences = [self._describe_unit()]
        if (units.sizes["images"] > 1).any():
            sentences.append(self._describe_pooling())
        sentences.append("Groups are described by their median and interquartile range.")
        tested = comparisons[comparisons["test"] != ""]
        if len(tested):
            sentences += self._describe_tests(comparisons, tested)
        elif len(comparisons):
            sentences.append(f"There were too few {units.plural} for statistical tests.")
        sentences.append(
            f"Statistics were computed with SciPy {version('scipy')} {self._cite(citations.SCIPY)}."
        )
        return sentences

    def _describe_unit(self) -> str:
        units = self.units
        if units.noun == "unit":
            return f"The unit of analysis was given by the column '{units.unit_column}'."
        return f"The unit of analysis was the {units.noun}."

    def _describe_pooling(self) -> str:
        units = self.units
        pooled = [one.title.lower() for one in units.measures if one.weights]
        start = f"Where one {units.noun} had several {units.rows} in a group,"
        if not pooled:
            return f"{start} their median was taken."
        sentence = f"{start} their totals were used for the {join_words(pooled)}"
        if len(pooled) < len(units.measures):
            sentence += ", and the median of their values otherwise"
        return f"{sentence}."

    def _describe_tests(self, comparisons: pd.DataFrame, tested: pd.DataFrame) -> list[str]:
        units = self.units
        references = comparisons["reference"].unique()
        which = "All pairs of groups were compared"
        if len(units.groups) == 2:
            which = "The two groups were compared"
        elif len(references) == 1:
            which = f"Each group was compared with {references[0]}"
        tests = []
        if (tested["test"] == MANN_WHITNEY).any():
            tests.append(f"two-sided Mann-Whitney U tests {self._cite(citations.MANN_WHITNEY)}")
        if (tested["test"] == WILCOXON).any():
            tests.append(
                f"two-sided Wilcoxon signed-rank tests {self._cite(citations.WILCOXON)} where the "
                f"same {units.plural} were in both"
            )
        sentences = [f"{which} by {', or by '.join(tests)}."]
        if tested["n_left_out"].any():
            sentences.append(
                f"Where two groups shared only some {units.plural}, the shared ones were compared "
                f"in pairs if they were at least {MIN_PAIRS}, and at least as many as the smaller "
                "group's others. Otherwise they were left out of that comparison."
            )
        sentences.append(
            "Effect sizes are the Hodges-Lehmann estimate of the difference "
            f"{self._cite(citations.HODGES_LEHMANN)}, with its unadjusted 95% confidence interval, "
            "and the rank-biserial correlation."
        )
        if len(tested) > 1:
            sentences.append(
                f"P values were adjusted over the {len(tested):,} tests to control the false "
                f"discovery rate {self._cite(citations.BENJAMINI_HOCHBERG)}, and an adjusted P "
                f"under {ALPHA} was considered significant."
            )
        else:
            sentences.append(f"A P value under {ALPHA} was considered significant.")
        if untested := len(comparisons) - len(tested):
            count = format_count(untested, "further comparisons")
            sentences.append(f"There were too few {units.plural} to test {count}.")
        return sentences

    def _find_card(self, digest: str) -> Card | None:
        """Return the card of the very weights that were used. A name alone may be reused."""
        if len(digest) < _DIGEST_LENGTH:
            return None
        used = " ".join((*self.table.text("model").unique(), *self.table.text("nuclei_model")))
        bundled = (load_model(name) for name in bundled_names() if name in used)
        models = (*self._other_models, *bundled)
        return next((one.card for one in models if one.sha256.startswith(digest)), None)

    def _describe_model(self, name: object, digest: object, card: Card | None) -> str:
        model = f"the model '{name}' (SHA-256 {str(digest)[:_DIGEST_LENGTH]})"
        if card is None:
            return f"{model} (SAY HOW IT WAS TRAINED, AND CITE ITS DATA)"
        network = "a convolutional network"
        if card.architecture.kind in citations.NETWORKS:
            title, paper = citations.NETWORKS[card.architecture.kind]
            network = f"a network based on {title} {self._cite(paper)}"
        datasets = self._name_datasets(citations.datasets_of(card))
        own_data = card.training_data.partition(". Before that: ")[0]
        if not card.parent:
            return f"{model}, {network} and trained on {datasets or own_data}"
        parent = f"'{card.parent}'" + (f", which was trained on {datasets}" if datasets else "")
        return f"{model}, {network} and fine-tuned on {own_data} from {parent}"

    def _name_datasets(self, names: Sequence[str]) -> str:
        return join_words([f"{name} {self._cite(citations.DATASETS[name])}" for name in names])

    def _cite(self, work: Work) -> str:
        self.references.append(work.full)
        return f"({work.short})"


def _describe_settings(settings: pd.Series, card: Card | None) -> list[str]:
    """Say at which resolution a model ran, and which of its settings were not its defaults."""
    runs = pd.DataFrame([dict(re.findall(r"(\w+)=(\S+)", text)) for text in settings.unique()])
    defaults = dict(card.labelling) if card else {}
    unit = "µm" if card and card.pixel_size else "pixels"
    units = {"min_core_area": f" {unit}²", "min_area": f" {unit}²", "smoothing": f" {unit}"}
    changed = []
    for name, title in _SETTINGS.items():
        values = sorted(runs[name].dropna().unique()) if name in runs else []
        if values and values != [str(defaults.get(name))]:
            texts = [_SWITCHES.get(value.lower(), value.removesuffix(".0")) for value in values]
            changed.append(f"{title} {' or '.join(texts)}{units.get(name, '') if card else ''}")
    if runs.empty:
        return []
    sentence = "It was run"
    if card and card.pixel_size:
        sentence += f" at {card.pixel_size:g} µm per pixel"
    if list(runs.get("precision", pd.Series()).unique()) == ["float32"]:
        sentence += " in full precision"
    if not card:
        sentence += f" with these settings: {', '.join(changed)}"
    elif changed:
        sentence += f" with its default settings, except for these: {', '.join(changed)}"
    else:
        sentence += " with its default settings"
    sentences = [f"{sentence}."]
    if "tta" in runs and (is_averaged := runs["tta"] == "True").any():
        where = "each image" if is_averaged.all() else "some images"
        sentences.append(f"Its output was averaged over eight flips and turns of {where}.")
    return sentences


def _escape(text: str) -> str:
    """Put text on one line, with a backslash before whatever Markdown would interpret."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
