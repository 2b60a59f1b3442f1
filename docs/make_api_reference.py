"""Write docs/api.md from the docstrings: `python docs/make_api_reference.py`.

griffe reads the source without importing it, so this needs neither torch nor napari.
"""

import re
from pathlib import Path

import griffe

PAGE = Path(__file__).with_name("api.md")
SOURCE = Path(__file__).parents[1] / "src"
PACKAGE = "napari_cmdnet"

INTRODUCTION = """\
# API reference

This page is generated from the docstrings by `python docs/make_api_reference.py`, so edit those and
not the page. [Python](python.md) introduces the functions with examples.
"""

# For each section after the package's own names: the modules and the names to describe in them.
# None stands for the module's `__all__`.
SECTIONS = {
    "Correction tools": {
        "editing.tools": None,
        "editing.scene": ["Scene", "ModelMaps"],
        "editing.change": ["Change"],
        "editing.review": ["ReviewQueue"],
    },
    "Saved corrections": {
        "editing.corrections": ["Corrections", "saved_corrections"],
        "editing.approved": ["approved_regions", "ApprovedRegion"],
    },
    "Audits": {"measurement.audit_estimates": ["AuditResult", "Estimate"]},
    "Training": {
        "training.progress": ["TrainingMonitor", "Progress"],
        "training.suggesting": ["suggest", "Suggestions", "Place"],
    },
}

# `Corrections` inherits these for its own use. Calling them would not save anything.
LEFT_OUT = {"enter", "play", "play_and_describe", "make_step", "statuses_after"}


def render_page():
    """Return the text of docs/api.md."""
    package = griffe.load(PACKAGE, search_paths=[SOURCE], allow_inspection=False)
    public = [package[name] for name in public_names()]
    blocks = [INTRODUCTION.strip(), "## Functions", f"Import these from `{PACKAGE}`."]
    for function in (one for one in public if one.is_function):
        blocks += describe(function)
    blocks += ["## Classes", f"Import these from `{PACKAGE}`."]
    for cls in (one for one in public if one.is_class):
        blocks += describe(cls)

    for title, modules in SECTIONS.items():
        blocks.append(f"## {title}")
        for path, names in modules.items():
            module = package[path]
            blocks += [f"### `{module.path}`", *docstring_blocks(module)]
            for name in names or module.exports:
                blocks += describe(module[name], level=4)
    return "\n\n".join(blocks) + "\n"


def public_names():
    """Return the names that the package's stub file exports, in alphabetical order."""
    stub = (SOURCE / PACKAGE / "__init__.pyi").read_text("utf-8")
    return sorted(re.findall(r"^from .* as (\w+)$", stub, re.M))


def describe(item, level=3):
    """Return the Markdown blocks for a function, or for a class with its members."""
    blocks = [f"{'#' * level} `{item.name}`"]
    if item.is_function:
        return [*blocks, signature(item, item.name), *docstring_blocks(item)]

    blocks += docstring_blocks(item)
    members = item.all_members
    for base in item.mro():
        if base.name in public_names():
            blocks.append(f"It also has the members of [`{base.name}`](#{base.name.lower()}).")
            members = item.members
    members = [one for name, one in members.items() if name[0] != "_" and name not in LEFT_OUT]
    if attributes := attribute_rows(item, members):
        blocks.append(table("Attribute", attributes))
    for method in (one for one in members if one.is_function):
        blocks += [signature(method, f"{item.name}.{method.name}"), *docstring_blocks(method)]
    return blocks


def attribute_rows(cls, members):
    """Return a row for each attribute or property that has a description or a type."""
    described_by_class = {
        attribute.name: attribute.description
        for section in sections_of(cls)
        if section.kind.value == "attributes"
        for attribute in section.value
    }
    rows = []
    for member in (one for one in members if one.is_attribute):
        own_description = member.docstring.value if member.docstring else ""
        description = own_description or described_by_class.get(member.name, "")
        if description or member.annotation:
            rows.append((member.name, member.annotation, description))
    return rows


def signature(function, name):
    """Return a function's signature as inline code, since fenced blocks are run as examples."""
    kinds = griffe.ParameterKind
    stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    parts = []
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is kinds.keyword_only and not any(part[0] == "*" for part in parts):
            parts.append("*")
        part = stars.get(parameter.kind, "") + parameter.name
        if parameter.annotation:
            part += f": {parameter.annotation}"
        if parameter.default is not None and parameter.kind not in stars:
            part += f" = {parameter.default}"
        parts.append(part)
    returns = f" -> {function.returns}" if function.returns else ""
    return f"> `{name}({', '.join(parts)}){returns}`"


def sections_of(item):
    """Return the sections of an item's Google-style docstring."""
    if item.docstring is None:
        return []
    return item.docstring.parse(
        "google", warnings=False, returns_multiple_items=False, returns_named_value=False
    )


def docstring_blocks(item):
    """Return the Markdown blocks for a docstring, without the attributes that it lists."""
    blocks = []
    for section in sections_of(item):
        kind = section.kind.value
        if kind == "text":
            blocks.append(section.value)
        elif kind == "parameters":
            rows = [(one.name, None, one.description) for one in section.value]
            blocks.append(table("Argument", rows))
        elif kind in ("returns", "yields"):
            blocks += [f"{kind.title()}: {one.description}" for one in section.value]
        elif kind == "raises":
            blocks += [f"Raises `{one.annotation}`: {one.description}" for one in section.value]
        elif kind != "attributes":
            raise ValueError(f"{item.path} has a docstring section of an unknown kind: {kind}")
    return blocks


def table(heading, rows):
    """Return a Markdown table for rows of a name, its type or None, and its description."""
    lines = [f"| {heading} | Description |", "|---|---|"]
    for name, annotation, description in rows:
        typed_name = f"`{name}: {annotation}`" if annotation else f"`{name}`"
        cells = (" ".join(cell.split()).replace("|", r"\|") for cell in (typed_name, description))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8", newline="\n")
