"""Read a recipe from TOML, and say what is wrong with it."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import ValidationError

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.models.model import SUFFIX
from napari_cmdnet.training.recipes import FORMAT_VERSION, TrainingRecipe

MAX_RECIPE_BYTES = 1 << 20
_BACKSLASHES = "Put a Windows path in single quotes, as in 'C:\\data', or write it with /."


def read_recipe(path: Path, data: Path | None = None) -> TrainingRecipe:
    """Its paths come back absolute. Folders start from `data` if given, else from the recipe's."""
    fields = _fields_in(path)
    if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(f"{path} is for a newer napari-cmdnet. Upgrade to use it.")
    try:
        recipe = TrainingRecipe.model_validate({"name": path.stem, **fields})
    except ValidationError as error:
        faults = "".join(f"\n  {_in_words(fault)}" for fault in error.errors())
        raise InputError(f"{path} is not a valid recipe:{faults}") from None
    base, training = data or path.parent, recipe.training
    for key in ("pretrained", "parent"):
        training = training.changed(**{key: _model_located(getattr(training, key), path.parent)})
    folders = [
        part.changed(
            folder=_located(part.folder, base),
            validation_folder=part.validation_folder and _located(part.validation_folder, base),
            teacher=_model_located(part.teacher, path.parent),
            corrections=part.corrections and _located(part.corrections, path.parent),
        )
        for part in recipe.data
    ]
    return recipe.changed(training=training, data=folders)


def _fields_in(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise InputError(f"{path} is larger than the limit for a recipe, 1 MB.")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save the recipe as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        advice = f" {_BACKSLASHES}" if "\\" in text else ""
        raise InputError(f"{path} is not valid TOML: {error}.{advice}") from None


def _model_located(name: str | None, base: Path) -> str | None:
    """A file's name becomes its path. That of a bundled model or a repository stays."""
    return _located(name, base) if name and name.lower().endswith(SUFFIX) else name


def _located(text: str, base: Path) -> str:
    if any(character < " " for character in text):  # "data\train" holds a tab
        raise InputError(f"The path {text!r} has a control character in it. {_BACKSLASHES}")
    written = PureWindowsPath(text)  # which takes both kinds of slash
    path = Path(written.as_posix()).expanduser()
    if written.drive and not path.is_absolute():
        raise InputError(f"{text} is a Windows path, which this computer does not have.")
    return str((base.expanduser() / path).absolute())


def _in_words(fault: Mapping[str, Any]) -> str:
    place = [part + 1 if isinstance(part, int) else part for part in fault["loc"]]
    if place and place[0] in ("architecture", "sizing", "normalisation"):
        del place[1:2]  # pydantic names the table's kind here
    match fault["type"]:
        case "extra_forbidden":
            words = f"unknown key{_hint(str(place[-1]))}"
        case "missing":
            words = "missing"
        case "union_tag_not_found":
            words = "its kind is missing"
        case "tuple_type" if place == ["data"]:
            words = "write each folder under [[data]], with double brackets"
        case _:
            words = fault["msg"].removeprefix("Value error, ")
    return ": ".join(filter(None, (".".join(map(str, place)), words)))


def _hint(key: str) -> str:
    schema = TrainingRecipe.model_json_schema()
    keys = {name for table in (schema, *schema["$defs"].values()) for name in table["properties"]}
    if key in keys:
        return " here; it belongs to another table, or to another kind"
    return "".join(f"; did you mean {near}?" for near in get_close_matches(key, keys, 1))
