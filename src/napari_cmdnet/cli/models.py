from typing import Annotated

from typer import Argument

from napari_cmdnet.cli.streams import plain


def models(names: Annotated[list[str] | None, Argument(metavar="[NAME|FILE...]")] = None) -> None:
    """Show the cards of the bundled models, or of these."""
    from napari_cmdnet.models.model import bundled_names, load_model

    for name in names or bundled_names():
        card = load_model(name).card
        print(plain(f"{card.name}: {card.summary}"))
        for heading, text in card.facts().items():
            print(plain(f"  {heading + ':':<15} {text}"))
        print()
