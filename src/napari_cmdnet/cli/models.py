"""The commands that list models and package one for bioimage.io."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from napari_cmdnet.cli.terminal import plain


def models(names: Annotated[list[str] | None, Argument(metavar="[NAME|FILE...]")] = None) -> None:
    """Show the cards of the bundled models, or of these."""
    from napari_cmdnet.models.model import bundled_names, load_model

    for name in names or bundled_names():
        card = load_model(name).card
        print(plain(f"{card.name}: {card.summary}"))
        for heading, text in card.facts().items():
            print(plain(f"  {heading + ':':<15} {text}"))
        print()


def package(
    model: Annotated[str, Argument(metavar="NAME|FILE", help="A bundled model or a model file.")],
    out: Annotated[Path, Option("--out", metavar="FILE.zip", help="The package to write.")],
    test: Annotated[
        bool, Option("--test", help="Then run bioimage.io's own test (the 'bioimageio' extra).")
    ] = False,
    with_names: Annotated[
        bool, Option("--with-names", help="Keep the names of training images on the model's card.")
    ] = False,
) -> None:
    """Export a model as a bioimage.io package."""
    from napari_cmdnet.models.bioimageio import check_package, export_model

    export_model(model, out, with_names=with_names)
    print(f"Saved {out}")
    if test:
        check_package(out.expanduser())
        print("It passes bioimage.io's test.")
