"""Numbers of things, in words for the user."""

# Endings of plurals and of their singulars, the more particular first.
_ENDINGS = {
    "nuclei": "nucleus",
    "nucleoli": "nucleolus",
    "villi": "villus",
    "acini": "acinus",
    "glomeruli": "glomerulus",
    "alveoli": "alveolus",
    "foci": "focus",
    "lumina": "lumen",
    "mitoses": "mitosis",
    "metastases": "metastasis",
    "vertices": "vertex",
    "ae": "a",
    "ies": "y",
    "sses": "ss",
    "ches": "ch",
    "shes": "sh",
    "xes": "x",
    "ss": "ss",
    "us": "us",
    "s": "",
}


def counted(count: int, plural: str) -> str:
    """As in "1 gland" and "2,400 glands". Plural, because models name their objects so."""
    return f"{count:,} {singular(plural) if count == 1 else plural}"


def singular(plural: str) -> str:
    """Of the last word. One that has no known ending stays as it is."""
    ending = next((ending for ending in _ENDINGS if plural.endswith(ending)), "")
    return plural.removesuffix(ending) + _ENDINGS.get(ending, "")
