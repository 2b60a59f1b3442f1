"""Read a recipe from TOML, and say what is wrong with it."""

import tomllib
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel, ValidationError

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.models.model import SUFFIX
from napari_cmdnet.training.lumen_recipe import LumenRecipe
from napari_cmdnet.training.prompt_recipe import PromptRecipe
from napari_cmdnet.training.recipes import FORMAT_VERSION, Data, TrainingRecipe

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

MAX_RECIPE_BYTES = 1 << 20
_BACKSLASHES = "Put a Windows path in single quotes, as in 'C:\\data', or write it with /."

AnyRecipe = TrainingRecipe | PromptRecipe | LumenRecipe
_Recipe = TypeVar("_Recipe", TrainingRecipe, PromptRecipe, LumenRecipe)


def read_recipe(path: Path, data: Path | None = None) -> TrainingRecipe:
    """Read and check a recipe, and make its paths absolute.

    Args:
        path: A TOML file. Relative paths to models and corrections start beside it.
        data: Where relative folders of images start. By default, also beside the recipe.
    """
    recipe = read_any_recipe(path, data)
    if not isinstance(recipe, TrainingRecipe):
        raise InputError(f"{path} is a recipe for {recipe.kind}, not for a segmentation model.")
    return recipe


def read_any_recipe(path: Path, data: Path | None = None) -> AnyRecipe:
    """Read a recipe as `read_recipe` does, also if its `kind` is "prompts" or "lumens"."""
    kind = _read_toml(path).get("kind")
    if kind == "lumens":
        lumens = _read_checked(LumenRecipe, path)
        tables = [one.changed(lumens=_resolve_path(one.lumens, path.parent)) for one in lumens.data]
        schedule = lumens.training.changed(
            parent=_resolve_path(lumens.training.parent, path.parent)
        )
        return lumens.changed(training=schedule, data=_resolve_tables(tables, path, data))

    recipe: TrainingRecipe | PromptRecipe
    if kind == "prompts":
        recipe = _read_checked(PromptRecipe, path)
    else:
        recipe = _read_checked(TrainingRecipe, path)
    models = {"pretrained": recipe.training.pretrained, "parent": recipe.training.parent}
    resolved = {key: _resolve_model(name, path.parent) for key, name in models.items()}
    training = recipe.training.changed(**resolved)
    return recipe.changed(training=training, data=_resolve_tables(recipe.data, path, data))


def _read_checked(kind: type[_Recipe], path: Path) -> _Recipe:
    fields = _read_toml(path)
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} is for a newer napari-cmdnet. Upgrade to use it.")
    try:
        return kind.model_validate({"name": path.stem, **fields})
    except ValidationError as error:
        faults = "".join(f"\n  {_describe_fault(fault, kind)}" for fault in error.errors())
        raise InputError(f"{path} is not a valid recipe:{faults}") from None


def _read_toml(path: Path) -> dict[str, object]:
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


def _resolve_tables(tables: Iterable[Data], recipe: Path, data: Path | None) -> list[Data]:
    data_folder = data or recipe.parent
    return [
        table.changed(
            folder=_resolve_path(table.folder, data_folder),
            validation_folder=_resolve_path(table.validation_folder, data_folder),
            teacher=_resolve_model(table.teacher, recipe.parent),
            corrections=_resolve_path(table.corrections, recipe.parent),
        )
        for table in tables
    ]


def _resolve_model(name: str | None, base: Path) -> str | None:
    """Make a model file's path absolute. The name of a bundled model or a repository stays."""
    is_file = name is not None and name.lower().endswith(SUFFIX)
    return _resolve_path(name, base) if is_file else name


def _resolve_path(text: str | None, base: Path) -> str | None:
    """Make a path absolute, whichever system's slashes it is written with."""
    if text is None:
        return None
    if any(character < " " for character in text):  # "data\train" holds a tab
        raise InputError(f"The path {text!r} has a control character in it. {_BACKSLASHES}")
    written = PureWindowsPath(text)  # which takes both kinds of slash
    path = Path(written.as_posix()).expanduser()
    if written.drive and not path.is_absolute():
        raise InputError(f"{text} is a Windows path, which this computer does not have.")
    return str((base.expanduser() / path).absolute())


def _describe_fault(fault: "ErrorDetails", kind: type[BaseModel]) -> str:
    """Put one of pydantic's errors in the terms of the TOML file, with tables counted from 1."""
    place = [part + 1 if isinstance(part, int) else part for part in fault["loc"]]
    if kind is TrainingRecipe and place and place[0] in ("architecture", "sizing", "normalisation"):
        del place[1:2]  # pydantic names the table's kind here
    match fault["type"]:
        case "extra_forbidden":
            words = f"unknown key{_unknown_key_hint(str(place[-1]), kind)}"
        case "missing":
            words = "missing"
        case "union_tag_not_found":
            words = "its kind is missing"
        case "tuple_type" if place == ["data"]:
            words = "write each folder under [[data]], with double brackets"
        case _:
            words = fault["msg"].removeprefix("Value error, ")
    dotted_key = ".".join(map(str, place))
    return ": ".join(part for part in (dotted_key, words) if part)


def _unknown_key_hint(key: str, kind: type[BaseModel]) -> str:
    """Return the rest of the message for an unknown key: that it is misplaced, or its spelling."""
    schema = kind.model_json_schema()
    keys = {name for table in (schema, *schema["$defs"].values()) for name in table["properties"]}
    if key in keys:
        return " here; it belongs to another table, or to another kind"
    near = get_close_matches(key, keys, n=1)
    return f"; did you mean {near[0]}?" if near else ""
