"""The model card: all that is needed to run a network, and all that a user should know of it."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from napari_cmdnet.core.records import Record

FORMAT_VERSION = 3
"""The version of the model file that this release writes, and the newest that it reads."""
SOFT_MAXIMUM = "softMaximum"
"""The key in a field's `json_schema_extra` for the most that a form offers. More may be valid."""

Share = Annotated[float, Field(ge=0, le=1)]
"""A probability or a fraction."""
Width = Annotated[int, Field(ge=4, le=512)]
"""A layer's number of channels."""
FirstWidth = Annotated[int, Field(ge=4, le=128)]
"""The channels of an encoder's first stage, of which the later stages have multiples."""
Blocks = Annotated[int, Field(ge=1, le=36)]
"""The number of blocks in a stage."""
Deviation = Annotated[float, Field(gt=0)]
ContourRadius = Annotated[int, Field(ge=1, le=16)] | Literal["graded"]
"""Model pixels to each side of an outline, or "graded": fading towards each object's middle."""

# Fine-tuning up to release 0.2.0 wrote "40 glands in 2 images (a.tif, b.tif). Before that: ...".
_LISTED_NAMES = re.compile(r"(in [\d,]+ images?) \(.*?\)(?=\. Before that: )", re.DOTALL)


class CMDCArchitecture(Record):
    """The switches of a network that takes constrained multi-scale dense connections (CMDC)."""

    encoder: bool = True
    """An encoder stage also sees the outputs before its usual input."""
    decoder: bool = True
    """The same in the decoder."""
    cross: bool = True
    """A skip connection also carries the finer and the coarser scales."""
    range: int = Field(default=1, ge=1, le=4)
    """How many neighbouring scales a connection reaches."""
    attention: bool = True
    """Channel attention in each stage of the decoder."""
    contour: bool = True
    """Whether contours are predicted. Without them, objects that touch merge."""


class CMDNetArchitecture(CMDCArchitecture):
    """The backbone and sizes of a CMD-Net."""

    kind: Literal["cmdnet"] = "cmdnet"
    backbone: Literal["resnet", "convnext"] = "resnet"
    blocks: tuple[Blocks, ...] = Field(default=(2, 2, 2, 2), min_length=3, max_length=4)
    width: FirstWidth = 64
    widths: tuple[Width, ...] = (32, 48, 64, 128)
    """The decoder's channels, finest first, at each of the encoder's scales but the coarsest."""
    context: bool = True
    """Three more ASC layers at stride 8, with rates from their own input."""
    adaptive: tuple[Literal[2, 4, 8, 16, 32], ...] = ()
    """The strides at which ASC replaces the 3×3 convolutions."""

    @model_validator(mode="before")
    @classmethod
    def _default_sizes_follow_the_backbone(cls, fields: object) -> object:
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
        strides = [finest << level for level in range(levels + 1)]
        missing = set(self.adaptive) - set(strides)
        if missing:
            raise ValueError(f"this encoder has no stage at the adaptive stride {min(missing)}")
        if self.backbone == "convnext" and strides[-1] in self.adaptive:
            raise ValueError(f"there is no 3×3 convolution at stride {strides[-1]}")
        return self


class UNetArchitecture(CMDCArchitecture):
    """The sizes of a U-Net."""

    kind: Literal["unet"] = "unet"
    width: FirstWidth = 32
    adaptive: tuple[Literal[1, 2, 4, 8, 16], ...] = ()


class FCNArchitecture(CMDCArchitecture):
    """The sizes of an FCN-8s."""

    kind: Literal["fcn8s"] = "fcn8s"
    width: FirstWidth = 64
    head_width: int = Field(default=1024, ge=4, le=4096)
    score_width: Width = 16
    adaptive: tuple[Literal[1, 2, 4, 8, 16], ...] = ()


class DeepLabArchitecture(CMDCArchitecture):
    """The sizes of a DeepLabV3."""

    kind: Literal["deeplabv3"] = "deeplabv3"
    blocks: tuple[Blocks, Blocks, Blocks, Blocks] = (2, 2, 2, 2)
    width: FirstWidth = 64
    head_width: Width = 256
    adaptive: tuple[Literal[4, 8, 16], ...] = ()


class ASCNetArchitecture(Record):
    """The sizes of an ASCNet, or of one of its paper's plain CNNs."""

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


Architecture = (
    CMDNetArchitecture
    | UNetArchitecture
    | FCNArchitecture
    | DeepLabArchitecture
    | ASCNetArchitecture
)
"""A network's kind and sizes. The fields become the arguments of the network's class."""


class AtPixelSize(Record):
    """A sizing that resamples the image until a pixel is `microns` micrometres."""

    kind: Literal["pixel size"] = "pixel size"
    microns: float = Field(ge=0.05, le=20)


class Native(Record):
    """A sizing that uses the image pixel for pixel, or resizes it by a set factor."""

    kind: Literal["native"] = "native"
    zoom: float = Field(default=1, ge=0.02, le=8)


class FixedShape(Record):
    """A sizing that resizes the whole image to a square."""

    kind: Literal["fixed shape"] = "fixed shape"
    side: int = Field(ge=32, le=4096)


class FixedColours(Record):
    """A normalisation by (value / white - mean) / deviation, for each of red, green and blue."""

    kind: Literal["fixed"] = "fixed"
    mean: tuple[float, float, float]
    deviation: tuple[Deviation, Deviation, Deviation]


IMAGENET_COLOURS = FixedColours(mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225))


class Standardised(Record):
    """A normalisation to zero mean and unit variance over the whole image."""

    kind: Literal["standardised"] = "standardised"


class PostProcessing(Record):
    """The settings that turn probabilities into objects.

    Cores, the sure insides of objects, are the seeds of a watershed. Areas and lengths are in
    micrometres for a model that works at a set pixel size, otherwise in the model's pixels.
    """

    object_threshold: Share = Field(
        default=0.5,
        title="Outline threshold",
        description="How sure the model must be of a pixel. Lower values give larger objects.",
        json_schema_extra={SOFT_MAXIMUM: 0.99},  # no pixel is more likely than 1
    )
    """Pixels more likely than this to be object are shared out among the cores."""
    core_threshold: Share = Field(
        title="Detection threshold",
        description="How sure it must be of an object's middle. Lower values find more objects.",
        json_schema_extra={SOFT_MAXIMUM: 0.99},
    )
    """A core's pixels are more likely than this to be object."""
    contour_threshold: Share = Field(
        title="Splitting threshold",
        description="How strong a border must be to part two objects. Lower values split more.",
    )
    """A core's pixels are at most this likely to be contour."""
    min_core_area: float = Field(
        ge=0,
        title="Smallest middle",
        description="An object needs at least this much area of which the model is sure.",
        json_schema_extra={SOFT_MAXIMUM: 1e7},
    )
    min_area: float = Field(
        ge=0,
        title="Smallest object",
        description="Smaller objects are dropped.",
        json_schema_extra={SOFT_MAXIMUM: 1e7},
    )
    fill_holes: bool = Field(
        default=True,
        title="Fill holes (lumens)",
        description="What an object encloses belongs to it.",
    )
    smoothing: float = Field(
        default=0,
        ge=0,
        le=50,
        title="Smoothing",
        description="Radius of the disk filter of the CMD-Net paper.",
    )
    vetting: bool = Field(
        default=False,
        title="Remove low-confidence objects",
        description=(
            "Undo cuts that follow no contour, and drop objects that are unsure as a whole."
        ),
    )

    @property
    def min_border_contour(self) -> float:
        """The mean contour probability along a border, below which vetting joins its two sides."""
        return 1.5 * self.contour_threshold

    @property
    def min_mean_probability(self) -> float:
        """The mean object probability, below which vetting drops an object."""
        return 1 - 0.7 * (1 - self.core_threshold)

    @property
    def trusted_area(self) -> float:
        """The area above which vetting keeps an object, whatever its mean probability."""
        return 10 * self.min_area


class Score(Record):
    """A model's accuracy on one test set.

    Object measures are pooled over the set; pixel Dice is the mean over its images.
    """

    test_set: str
    f1: float | None = None
    dice: float | None = None
    hausdorff: float | None = None
    pixel_dice: float | None = None


class Card(Record):
    """How to build and run a model, what it was trained on, and how well it does."""

    format_version: int = FORMAT_VERSION
    name: str = Field(min_length=1, max_length=200)
    summary: str
    objects: str
    """What it finds, in the plural: "glands"."""
    architecture: Architecture = Field(discriminator="kind")
    sizing: AtPixelSize | Native | FixedShape = Field(discriminator="kind")
    normalisation: FixedColours | Standardised = Field(discriminator="kind")
    mirror: int = Field(default=0, ge=0, le=256, multiple_of=32)
    """Model pixels by which the image is mirrored past its edge."""
    halo: int = Field(ge=0, le=512, multiple_of=32)
    """Model pixels that a tile reads around itself."""
    labelling: PostProcessing
    contour_radius: ContourRadius | None = None
    """The contour that it learned, which fine-tuning keeps to. None for its network's default."""
    training_data: str
    scores: tuple[Score, ...] = ()
    limits: str = ""
    terms: str
    """The terms of use of the weights."""
    parent: str | None = None
    """The name of the model that this one was tuned from."""
    parent_sha256: str | None = None

    @property
    def pixel_size(self) -> float | None:
        """The micrometres per pixel that the model works at, or None if it has no set size."""
        return self.sizing.microns if isinstance(self.sizing, AtPixelSize) else None

    @property
    def finds_many_nuclei(self) -> bool:
        """Whether it finds the nuclei of a tissue, and not the one of a picture of a cell."""
        return self.objects == "nuclei" and not isinstance(self.sizing, FixedShape)

    def facts(self) -> dict[str, str]:
        """Describe the card in words, by heading. Headings with nothing to say are left out."""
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
            **{score.test_set: _format_score(score) for score in self.scores},
            "Limits": self.limits,
            "Terms": self.terms,
        }
        return {heading: text for heading, text in facts.items() if text}


def _format_score(score: Score) -> str:
    parts = (
        ("F1 {:.3f}", score.f1),
        ("Dice {:.3f}", score.dice),
        ("Hausdorff {:.1f}", score.hausdorff),
        ("pixel Dice {:.3f}", score.pixel_dice),
    )
    return ", ".join(text.format(value) for text, value in parts if value is not None)


def without_image_names(training_data: str) -> str:
    """Remove the images' names from a card's account of its training data, but not their count."""
    return _LISTED_NAMES.sub(r"\1", training_data)
