"""Options that several commands share."""

from typing import Annotated

from typer import Option

ModelName = Annotated[
    str, Option("--model", metavar="NAME|FILE", help="A bundled model or a model file.")
]
PixelSize = Annotated[
    float | None,
    Option(
        "--pixel-size", metavar="UM", help="Micrometres per pixel. Default: what the file states."
    ),
]
Device = Annotated[str, Option("--device", metavar="D", help="auto, cpu, cuda, cuda:1 or mps.")]
Tta = Annotated[bool, Option("--tta", help="Average eight flips and turns: eight times the work.")]
Precision = Annotated[
    str, Option("--precision", metavar="auto|float32", help="auto is the device's fastest.")
]
Channel = Annotated[
    int | None, Option("--channel", metavar="N", help="Use only this channel, counted from 0.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
