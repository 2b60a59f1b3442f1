"""The model card: all that is needed to run a network, and all that a user should know of it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from napari_cmdnet.core.errors import InputError

FORMAT_VERSION = 3

Share = Annotated[float, Field(ge=0, le=1)]
Width = Annotated[int, Field(ge=4, le=512)]
FirstWidth = Annotated[int, Field(ge=4, le=128)]
Blocks = Annotated[int, Field(ge=1, le=36)]
Deviation = Annotated[float, Field(gt=0)]

# Fine-tuning up to release 0.2.0 wrote "40 glands in 2 images (a.tif, b.tif). Before that: ...".
_LISTED_NAMES = re.compile(r"(in [\d,]+ images?) \(.*?\)(?=\. Before that: )", re.DOTALL)


class Record(BaseModel):
    """Immutable, checked data that is stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def changed(self, **changes: Any) -> Self:
        try:
            return self.model_validate({**dict(self), **changes})
        except ValidationError as error:
            raise InputError(f"Invalid setting: {first_fault(error)}.") from None


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    return ": ".join(filter(None, (".".join(map(str, fault["loc"])), fault["msg"])))


class HostLayout(Record):
    """A network that takes constrained multi-scale dense connections (CMDC)."""

    encoder: bool = True
    decoder: bool = True
    cross: bool = True
    range: int = Field(default=1, ge=1, le=4)
    """How many neighbouring scales a connection reaches."""
    attention: bool = True
    contour: bool = True


class CMDNetLayout(HostLayout):
    kind: Literal["cmdnet"] = "cmdnet"
    backbone: Literal["resnet", "convnext"] = "resnet"
    blocks: tuple[Blocks, ...] = Field(default=(2, 2, 2, 2), min_length=3, max_length=4)
    width: FirstWidth = 64
    widths: tuple[Width, ...] = (32, 48, 64, 128)
    """Of the decoder, finest first: one for each of the encoder's scales but the coarsest."""
    context: bool = True
    """Three more ASC layers at stride 8, with rates from their own input."""
    adaptive: tuple[Literal[2, 4, 8, 16, 32], ...] = ()
    """The strides at which ASC replaces the 3×3 convolutions."""

    @model_validator(mode="before")
    @classmethod
    def _default_sizes_follow_the_backbone(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("backbone") == "convnext":
            return {"blocks": (3, 3, 9), "width": 96, "widths": (48, 80), **fields}
        return fields

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        # A ResNet's stem is a scale of its own, and a ConvNeXt's is part of its first stage.
        levels = len(self.blocks) if self.backbone == "resnet" else len(self.blocks) - 1
        if len(self.widths) != levels:
            raise ValueError(f"with these blocks, widths needs {levels} numbers")
        finest = 2 if self.backbone == "resnet" else 4
        if unused := set(self.adaptive) - {finest << level for level in range(levels + 1)}:
            raise ValueError(f"this encoder has no stage at the adaptive stride {min(unused)}")
        if self.backbone == "convnext" and finest << levels in self.adaptive:
            raise ValueError(f"there is no 3×3 convolution at stride {finest << levels}")
        return self


class UNetLayout(HostLayout):
    kind: Literal["unet"] = "unet"
    width: FirstWidth = 32
    adaptive: tuple[Literal[1, 2, 4, 8, 16], ...] = ()


class FCNLayout(HostLayout):
    kind: Literal["fcn8s"] = "fcn8s"
    width: FirstWidth = 64
    head_width: int = Field(default=1024, ge=4, le=4096)
    score_width: Width = 16
    adaptive: tuple[Literal[1, 2, 4, 8, 16], ...] = ()


class DeepLabLayout(HostLayout):
    kind: Literal["deeplabv3"] = "deeplabv3"
    blocks: tuple[Blocks, Blocks, Blocks, Blocks] = (2, 2, 2, 2)
    width: FirstWidth = 64
    head_width: Width = 256
    adaptive: tuple[Literal[4, 8, 16], ...] = ()


class ASCNetLayout(Record):
    kind: Literal["ascnet"] = "ascnet"
    depth: int = Field(ge=2, le=64)
    width: Width
    dilations: tuple[Annotated[int, Field(ge=1, le=64)], ...] | None = None
    """A fixed rate for each layer, in place of the learned ones."""
    contour: bool = True

    @model_validator(mode="after")
    def _one_dilation_a_layer(self) -> Self:
        if self.dilations is not None and len(self.dilations) != self.depth:
            raise ValueError(f"dilations needs one number for each of the {self.depth} layers")
        return self


Layout = CMDNetLayout | UNetLayout | FCNLayout | DeepLabLayout | ASCNetLayout


class AtPixelSize(Record):
    """The image is resampled until a pixel is this many micrometres."""

    kind: Literal["pixel size"] = "pixel size"
    microns: float = Field(ge=0.05, le=20)


class Native(Record):
    """The image is used pixel for pixel, or enlarged by a set factor."""

    kind: Literal["native"] = "native"
    zoom: float = Field(default=1, ge=0.02, le=8)


class FixedShape(Record):
    """The whole image is resized to a square."""

    kind: Literal["fixed shape"] = "fixed shape"
    side: int = Field(ge=32, le=4096)


class FixedColours(Record):
    """(value / white - mean) / deviation, for each of red, green and blue."""

    kind: Literal["fixed"] = "fixed"
    mean: tuple[float, float, float]
    deviation: tuple[Deviation, Deviation, Deviation]


class Standardised(Record):
    """Zero mean and unit variance over the whole image."""

    kind: Literal["standardised"] = "standardised"


class Labelling(Record):
    """How probabilities become objects.

    Areas and lengths are in micrometres for a model that works at a set pixel size, otherwise in
    the model's pixels.
    """

    object_threshold: Share = 0.5
    """Pixels more likely than this to be object are shared out among the cores."""
    core_threshold: Share
    """A core is more likely than this to be object..."""
    contour_threshold: Share
    """...and at most this likely to be contour."""
    min_core_area: float = Field(ge=0)
    min_area: float = Field(ge=0)
    fill_holes: bool = True
    smoothing: float = Field(default=0, ge=0, le=50)
    """Radius of the paper's disk filter."""
    vetting: bool = False
    """Whether cuts below `least_border` are undone, and objects below `least_mean` dropped."""

    @property
    def least_border(self) -> float:
        """Of the mean contour probability where two objects touch."""
        return 1.5 * self.contour_threshold

    @property
    def least_mean(self) -> float:
        """Of the mean object probability within one."""
        return 1 - 0.7 * (1 - self.core_threshold)

    @property
    def trusted_area(self) -> float:
        """A larger object is kept whatever its mean."""
        return 10 * self.min_area


class Score(Record):
    """Object measures are pooled over the set; pixel Dice is the mean over its images."""

    test_set: str
    f1: float | None = None
    dice: float | None = None
    hausdorff: float | None = None
    pixel_dice: float | None = None


class Card(Record):
    format_version: int = FORMAT_VERSION
    name: str = Field(min_length=1, max_length=200)
    summary: str
    objects: str
    """What it finds, in the plural: "glands"."""
    architecture: Layout = Field(discriminator="kind")
    sizing: AtPixelSize | Native | FixedShape = Field(discriminator="kind")
    normalisation: FixedColours | Standardised = Field(discriminator="kind")
    mirror: int = Field(default=0, ge=0, le=256, multiple_of=32)
    """Model pixels by which the image is mirrored past its edge."""
    halo: int = Field(ge=0, le=512, multiple_of=32)
    """Model pixels that a tile reads around itself."""
    labelling: Labelling
    training_data: str
    scores: tuple[Score, ...] = ()
    limits: str = ""
    terms: str
    parent: str | None = None
    parent_sha256: str | None = None

    @property
    def pixel_size(self) -> float | None:
        return self.sizing.microns if isinstance(self.sizing, AtPixelSize) else None

    def facts(self) -> dict[str, str]:
        """The card in words, by heading."""
        match self.sizing:
            case AtPixelSize(microns=microns):
                sizing = f"Resampled to {microns:g} µm per pixel"
            case FixedShape(side=side):
                sizing = f"Resized to {side} × {side} pixels"
            case Native(zoom=zoom) if zoom != 1:
                sizing = f"Resized by a factor of {zoom:g}"
            case _:
                sizing = "Used at its own size"
        facts = {
            "Input": sizing,
            "Trained on": self.training_data,
            "Tuned from": self.parent or "",
            **{score.test_set: _in_words(score) for score in self.scores},
            "Limits": self.limits,
            "Terms": self.terms,
        }
        return {heading: text for heading, text in facts.items() if text}


def _in_words(score: Score) -> str:
    parts = (
        ("F1 {:.3f}", score.f1),
        ("Dice {:.3f}", score.dice),
        ("Hausdorff {:.1f}", score.hausdorff),
        ("pixel Dice {:.3f}", score.pixel_dice),
    )
    return ", ".join(text.format(value) for text, value in parts if value is not None)


def without_image_names(training_data: str) -> str:
    """A card's account of its training data, with the numbers of images but not their names."""
    return _LISTED_NAMES.sub(r"\1", training_data)
