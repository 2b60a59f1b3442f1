"""The report as one HTML file, with its plots inside it and no script."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import pandas as pd

from napari_cmdnet.core.text import format_count
from napari_cmdnet.reporting.measures import Measure
from napari_cmdnet.reporting.methods import Methods
from napari_cmdnet.reporting.units import IMAGE, Units
from napari_cmdnet.reporting.wording import (
    MAX_BRACKETS,
    decimals_for,
    describe_plots,
    format_p,
    format_range,
    format_value,
    join_words,
    summarise,
)

_MAX_NAMED_DIFFERENCES = 4
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="napari-cmdnet">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white; }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1.5rem; overflow-wrap: break-word; }
h1 { font-size: 1.6rem; margin-bottom: .3rem; }
h2 { font-size: 1.25rem; margin-top: 2.2rem; border-bottom: 1px solid #ccc; }
h3 { font-size: 1.05rem; margin: 2rem 0 0; }
a { color: #0b5cad; }
.measure { display: flex; flex-wrap: wrap; gap: 0 2.5rem; align-items: center; }
.measure > .scroll { flex: 1 1 auto; min-width: 0; }
figure { margin: 0; max-width: 100%; }
img { max-width: 100%; zoom: 1.25; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; margin: .7rem 0; font-size: .9rem; width: 100%;
  border-block: 1.5px solid #333; font-variant-numeric: tabular-nums; }
thead th { border-bottom: 1px solid #333; vertical-align: bottom; }
th, td { padding: .2rem .55rem; text-align: right; }
td, thead th { white-space: nowrap; }
th:first-child { text-align: left; padding-left: 0; }
tbody th { font-weight: inherit; overflow-wrap: anywhere; min-width: 9rem; }
tr.significant { font-weight: 600; }
.small { color: #555; font-size: .87rem; margin: .2rem 0; }
.cautions { border-left: 3px solid #d9480f; background: #fff6f0; padding: .6rem 1rem .6rem 2rem; }
@media print { section { break-inside: avoid; } body { margin: 0; } :root { font-size: 11px; } }
</style>
"""


def render_page(
    title: str,
    units: Units,
    groups: pd.DataFrame,
    comparisons: pd.DataFrame,
    notes: Sequence[str],
    methods: Methods,
    svgs: Mapping[Measure, bytes],
) -> str:
    """Return the page: the findings, the cautions, each measure, and the methods."""
    blocks = [
        _HEAD + _tag("title", title),
        _tag("h1", title),
        _tag("p", summarise(units, comparisons)),
        _list_findings(units, comparisons),
    ]
    if notes:
        blocks += [_tag("h2", "Before you rely on this"), _bullets(notes, "cautions")]
    blocks += [_tag("h2", "Groups"), _composition_table(units)]
    blocks += [_tag("h2", "Measures"), _tag("p", _legend(units, comparisons))]
    for number, measure in enumerate(units.measures):
        own_groups = groups[groups["measure"] == measure.column]
        own_comparisons = comparisons[comparisons["measure"] == measure.column]
        content = _measure_section(units, measure, own_groups, own_comparisons, svgs[measure])
        blocks.append(f'<section id="measure-{number}">\n{content}\n</section>')
    blocks.append(_tag("h2", "Methods"))
    for heading, text in methods.paragraphs.items():
        blocks.append(f"<p>{_tag('b', f'{heading}.')} {escape(text)}</p>")
    blocks += [_tag("h2", "References"), _bullets(methods.references), "</html>\n"]
    return "\n".join(blocks)


def _list_findings(units: Units, comparisons: pd.DataFrame) -> str:
    """Say for each measure which groups are significantly higher or lower than which."""
    significant = comparisons[comparisons["significant"]]
    if significant.empty:
        if (comparisons["test"] == "").all():
            return ""
        return _tag(
            "p",
            "That does not show that the groups are alike. The confidence intervals below say "
            "how large a difference is still compatible with the data.",
        )
    items = []
    for number, measure in enumerate(units.measures):
        if (significant["measure"] == measure.column).any():
            own = comparisons[comparisons["measure"] == measure.column]
            link = f'<a href="#measure-{number}">{escape(measure.title)}</a>'
            items.append(f"<li>{link} {escape(_describe_finding(units, measure, own))}.</li>")
    return f"<ul>{''.join(items)}</ul>"


def _describe_finding(units: Units, measure: Measure, comparisons: pd.DataFrame) -> str:
    """Complete a sentence that begins with a measure's title."""
    significant = comparisons[comparisons["significant"]]
    if len(significant) > _MAX_NAMED_DIFFERENCES:
        medians = units.values[measure.column].groupby("group").median().dropna().sort_values()
        tests = (comparisons["test"] != "").sum()
        return (
            f"differs in {len(significant)} of {tests} comparisons. From the lowest median to the "
            f"highest, the groups are {join_words(list(medians.index))}"
        )
    lower_than = defaultdict(list)
    for row in significant.to_dict("records"):
        pair = row["group"], row["reference"]
        higher, lower = pair if row["rank_biserial"] > 0 else pair[::-1]
        lower_than[higher].append(lower)
    clauses = [f"in {higher} than in {join_words(lower)}" for higher, lower in lower_than.items()]
    return f"is higher {', and '.join(clauses)}"


def _composition_table(units: Units) -> str:
    """Count what each group is made of, and how much of that was reviewed."""
    table = units.table
    by_group = table.text(units.group_column)
    sizes = units.sizes.groupby("group")
    columns = {
        units.plural.capitalize(): sizes.size(),
        units.rows.capitalize(): sizes["images"].sum(),
        units.objects.capitalize(): sizes["objects"].sum(min_count=1),
        "Cut by an edge": table.numbers("cut_by_edge_count").groupby(by_group).sum(min_count=1),
        "Tissue (mm²)": table.numbers("tissue_area_mm2").groupby(by_group).sum(min_count=1),
    }
    if units.unit_column == IMAGE:
        columns["Images"] = sizes.size()
    if "review" in table:
        is_reviewed = table.text("review").isin(["approved", "partly reviewed"])
        heading = f"{units.rows.capitalize()} edited or approved"
        columns[heading] = is_reviewed.groupby(by_group).sum()
    shown = pd.DataFrame(columns).loc[units.groups].dropna(axis=1, how="all")
    decimals = {"Tissue (mm²)": decimals_for(columns["Tissue (mm²)"].median())}
    rows = [
        [
            str(group),
            *(format_value(value, decimals.get(str(name), 0)) for name, value in row.items()),
        ]
        for group, row in shown.iterrows()
    ]
    return _table(["Group", *shown.columns], rows)


def _legend(units: Units, comparisons: pd.DataFrame) -> str:
    sentences = [describe_plots(units, comparisons)]
    if len(comparisons):
        sentences.append(
            "In the tables, significant rows are bold. A difference is the first group minus the "
            "second, by the Hodges-Lehmann estimate, which need not equal the difference of the "
            "medians. Its interval is not adjusted. The rank-biserial correlation r is +1 if the "
            "first group is always the higher, and −1 if it is always the lower."
        )
    return " ".join(sentences)


def _measure_section(
    units: Units, measure: Measure, groups: pd.DataFrame, comparisons: pd.DataFrame, svg: bytes
) -> str:
    decimals = decimals_for(float(units.values[measure.column].abs().median()) * measure.scale)
    remarks = [f"This was {measure.definition}."] if measure.definition else []
    if comparisons["significant"].sum() > MAX_BRACKETS:
        remarks.append("There are too many differences for brackets, so see the table.")
    source = "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
    blocks = [
        _tag("h3", measure.label),
        f'<p class="small">{escape(" ".join(remarks))}</p>',
        f'<div class="measure"><figure><img alt="{escape(measure.title)} by group" src="{source}">',
        f"</figure>{_groups_table(measure, groups, decimals)}</div>",
    ]
    if len(comparisons):
        blocks.append(_comparisons_table(measure, comparisons, decimals))
    return "\n".join(blocks)


def _groups_table(measure: Measure, groups: pd.DataFrame, decimals: int) -> str:
    scale = measure.scale
    rows = [
        [
            row["group"],
            f"{row['n']:,}",
            format_value(scale * row["median"], decimals),
            format_range(scale * row["median_ci_low"], scale * row["median_ci_high"], decimals),
            format_range(scale * row["q1"], scale * row["q3"], decimals) if row["n"] > 1 else "–",
        ]
        for row in groups.to_dict("records")
    ]
    return _table(["Group", "n", "Median", "Its 95% CI", "Quartiles"], rows)


def _comparisons_table(measure: Measure, comparisons: pd.DataFrame, decimals: int) -> str:
    scale = measure.scale
    rows = []
    for row in comparisons.to_dict("records"):
        counts = f"{row['n_group']:,} and {row['n_reference']:,}"
        if row["paired"]:
            counts = format_count(row["n_group"], "pairs")
        if row["n_left_out"]:
            counts += f" ({row['n_left_out']:,} left out)"
        cells = [f"{row['group']} against {row['reference']}", counts]
        cells.append(format_value(scale * row["difference"], decimals, signed=True))
        if row["test"]:
            cells.append(format_range(scale * row["ci_low"], scale * row["ci_high"], decimals))
            cells.append(format_value(row["rank_biserial"], 2, signed=True))
            cells += [format_p(row["p"]), format_p(row["p_adjusted"])]
        else:
            cells += ["too few to test", "–", "–", "–"]
        rows.append(cells)
    difference = "Difference (points)" if measure.symbol == "%" else "Difference"
    headings = ["Comparison", "n", difference, "95% CI", "r", "P", "Adjusted P"]
    return _table(headings, rows, list(comparisons["significant"]))


def _table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], is_bold: Sequence[bool] = ()
) -> str:
    """Return a table whose first column names its rows."""
    lines = [f"<thead><tr>{''.join(_tag('th', heading) for heading in headings)}</tr></thead>"]
    for index, (name, *cells) in enumerate(rows):
        start = '<tr class="significant">' if is_bold and is_bold[index] else "<tr>"
        lines.append(f"{start}{_tag('th', name)}{''.join(_tag('td', one) for one in cells)}</tr>")
    body = "\n".join(lines)
    return f'<div class="scroll"><table>\n{body}\n</table></div>'


def _bullets(sentences: Iterable[str], style: str = "") -> str:
    return f'<ul class="{style}">{"".join(_tag("li", one) for one in sentences)}</ul>'


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
