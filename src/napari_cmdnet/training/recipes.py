"""A recipe: all that decides a model trained from scratch. Nothing here imports torch."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from napari_cmdnet.images.pixel_size import LARGEST, SMALLEST
from napari_cmdnet.models.card import (
    ASCNetLayout,
    AtPixelSize,
    Card,
    CMDNetLayout,
    DeepLabLayout,
    FCNLayout,
    FixedColours,
    FixedShape,
    HostLayout,
    Labelling,
    Layout,
    Native,
    Record,
    Share,
    Standardised,
    UNetLayout,
)

FORMAT_VERSION = 1
IMAGENET_RESNET18 = "timm/resnet18.tv_in1k"
IMAGENET_CONVNEXT = "timm/convnext_tiny.fb_in22k"
IMAGENET_COLOURS = FixedColours(mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225))

_HALOS = {"cmdnet": 160, "unet": 160, "fcn8s": 224, "deeplabv3": 320, "ascnet": 64}
_USUAL_STEPS = 2000

Rate = Annotated[float, Field(gt=0, le=1)]
Text = Annotated[str, Field(min_length=1)]

NETWORKS: dict[str, Layout] = {
    "CMD-Net (glands, large objects)": CMDNetLayout(),
    "CMD-Net on ConvNeXt (as glands)": CMDNetLayout(backbone="convnext"),
    "ASCNet-14 (nuclei, small objects)": ASCNetLayout(depth=14, width=32),
    "ASCNet-7 (smallest)": ASCNetLayout(depth=7, width=8),
    "U-Net with CMDC": UNetLayout(),
    "DeepLabV3 with CMDC": DeepLabLayout(),
    "FCN-8s with CMDC": FCNLayout(),
}


class Feed(Record):
    """How one body of annotations is used."""

    batch: int = Field(default=8, ge=1, le=1024)
    """Crops from it in each step."""
    merged: bool = False
    """Whether objects that touch share a label, so that "no contour" is doubtful inside them."""
    crowded: bool = False
    """Whether each image is also learned from with its neighbouring objects pushed together."""
    validation: float = Field(default=0.2, ge=0, le=0.5)
    """The share of its cases that is held out."""
    fold: int = Field(default=0, ge=0)
    """Which of the disjoint shares that is."""
    case: re.Pattern[str] = re.compile(r"\d{6,}")
    """Images are of one case if this finds the same text in their names."""

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.fold >= (folds := int(1 / self.validation + 1e-6) if self.validation else 1):
            raise ValueError(f"with this share for validation, the last fold is {folds - 1}")
        return self


class Data(Feed):
    folder: Text
    validation_folder: Text | None = None
    """In place of a share of `folder`."""
    pixel_size: float | None = Field(default=None, ge=SMALLEST, le=LARGEST)
    channel: int | None = Field(default=None, ge=0)
    partial: bool = False
    teacher: Text | None = None
    """A model that labels the folder's images, which then need no annotations."""
    corrections: Text | None = None
    """A folder with NAME.geojson for those images in which regions overrule the teacher."""

    @model_validator(mode="after")
    def _teacher_has_no_annotations(self) -> Self:
        if self.corrections and not self.teacher:
            raise ValueError("corrections needs a teacher")
        if self.teacher and (self.validation_folder or self.partial):
            raise ValueError("validation_folder and partial are for annotations, not for a teacher")
        return self


class Schedule(Record):
    steps: int | None = Field(default=None, ge=1, le=100_000_000)
    seconds: float | None = Field(default=None, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**63)
    crop: int | None = Field(default=None, ge=64, le=2048, multiple_of=32)
    learning_rate: Rate = 1.5e-3
    encoder_learning_rate: Rate | None = None
    rate_learning_rate: Rate | None = None
    """For the layers that compute a rate field. With it, they also have no weight decay."""
    weight_decay: Share = 0.05
    loss: Literal["cross-entropy and dice", "cross-entropy"] = "cross-entropy and dice"
    contour_radius: int | None = Field(default=None, ge=1, le=16)
    pretrained: Text | None = None
    """The encoder's weights: a repository on the Hugging Face hub, or a .safetensors file."""
    frozen_stages: int = Field(default=0, ge=0, le=5)
    """How many of the encoder's first stages keep their weights, which makes steps faster."""
    frozen_depthwise: bool = False
    """Whether depthwise convolutions keep their weights, whose gradient is slow on a CPU."""
    parent: Text | None = None
    """A model of the same architecture to go on from: a bundled one's name, or a file."""
    anchor: Share = 0
    """The share of the parent's weights that is blended back into the result."""
    imitation: float = Field(default=0, ge=0, le=1000)
    """The weight of matching, on crops with ink and blur, the parent's features without them."""
    checkpoint_seconds: float = Field(default=120, ge=0)
    cuda_graph: bool = False

    @property
    def most_steps(self) -> int | None:
        return self.steps or (None if self.seconds else _USUAL_STEPS)


class Augmentation(Record):
    """Crops are always turned and mirrored. The rest is off at 0."""

    zoom: float = Field(default=0.4, ge=0, le=1.5)
    """The greatest change of size, as a natural logarithm."""
    stretch: Share = 0.15
    warp: float = Field(default=6, ge=0, le=32)
    """In model pixels."""
    colour: float = Field(default=1, ge=0, le=4)
    odd_colours: Share = 0
    """The share of crops that get any hue, or none."""
    glass: Share = 0
    """The share of crops that are partly blanked, so that bare glass is not taken for a lumen."""
    tears: Share = 0
    """The share in which patches between the objects are blanked."""
    ink: Share = 0
    blur: float = Field(default=0, ge=0, le=8)
    """The greatest σ, in model pixels."""


def has_backbone(layout: Layout) -> bool:
    return isinstance(layout, CMDNetLayout | DeepLabLayout)


class TrainingRecipe(Record):
    format_version: Literal[1] = 1
    name: str = Field(min_length=1, max_length=200)
    objects: str = Field(default="objects", min_length=1, max_length=60)
    summary: str = ""
    limits: str = ""
    terms: str = "Those of its training data."
    halo: int | None = Field(default=None, ge=0, le=512, multiple_of=32)
    mirror: int | None = Field(default=None, ge=0, le=256, multiple_of=32)
    architecture: Layout = Field(default=CMDNetLayout(), discriminator="kind")
    sizing: AtPixelSize | Native | FixedShape | None = Field(default=None, discriminator="kind")
    normalisation: FixedColours | Standardised | None = Field(default=None, discriminator="kind")
    labelling: Labelling | None = None
    training: Schedule = Schedule()
    augmentation: Augmentation = Augmentation()
    data: tuple[Data, ...] = ()

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.labelling and not self.sizing:
            raise ValueError("[labelling] needs [sizing], which gives its areas their unit")
        if self.training.pretrained and not has_backbone(self.architecture):
            raise ValueError("training.pretrained needs the architecture cmdnet or deeplabv3")
        if self.training.parent and self.training.pretrained:
            raise ValueError("training.parent brings its own encoder, so leave pretrained out")
        if self.training.parent and not (self.sizing and self.normalisation):
            raise ValueError("training.parent needs [sizing] and [normalisation]")
        for key in ("frozen_stages", "frozen_depthwise"):
            if not getattr(self.training, key):
                continue
            if not (self.training.pretrained or self.training.parent):
                raise ValueError(f"training.{key} needs training.pretrained or training.parent")
            if not isinstance(self.architecture, HostLayout):
                raise ValueError(f"training.{key} needs a network with an encoder")
        if any(part.teacher for part in self.data) and not (self.sizing and self.normalisation):
            raise ValueError("a teacher needs [sizing] and [normalisation]")
        for key in ("anchor", "imitation"):
            if getattr(self.training, key) and not self.training.parent:
                raise ValueError(f"training.{key} needs training.parent")
        if self.training.imitation and self.training.cuda_graph:
            raise ValueError("training.imitation does not work with training.cuda_graph")
        return self

    def card(self) -> Card:
        """With stand-ins for what the annotations have yet to settle."""
        mirror = 32 * isinstance(self.architecture, HostLayout)
        return Card(
            name=self.name,
            summary=self.summary or f"{self.objects.capitalize()}, trained from scratch",
            objects=self.objects,
            architecture=self.architecture,
            sizing=self.sizing or Native(),
            normalisation=self.normalisation or IMAGENET_COLOURS,
            mirror=mirror if self.mirror is None else self.mirror,
            halo=_HALOS[self.architecture.kind] if self.halo is None else self.halo,
            labelling=self.labelling
            or Labelling(core_threshold=0.5, contour_threshold=0.5, min_core_area=0, min_area=0),
            training_data="",
            limits=self.limits,
            terms=self.terms,
        )


def preset(
    layout: Layout, objects: str, seconds: float, seed: int, from_imagenet: bool
) -> TrainingRecipe:
    """With the learning rates of the bundled models. The annotations settle scale and colours."""
    schedule = Schedule().changed(seconds=seconds, seed=seed)
    if isinstance(layout, ASCNetLayout):
        schedule = schedule.changed(learning_rate=5e-3, rate_learning_rate=2e-3, weight_decay=0.02)
    elif from_imagenet and isinstance(layout, CMDNetLayout) and layout.backbone == "convnext":
        schedule = schedule.changed(
            pretrained=IMAGENET_CONVNEXT, encoder_learning_rate=2e-4, frozen_stages=1
        )
    elif from_imagenet and has_backbone(layout):
        schedule = schedule.changed(pretrained=IMAGENET_RESNET18, encoder_learning_rate=5e-4)
    recipe = TrainingRecipe(name="new", architecture=layout, training=schedule)
    return recipe.changed(objects=objects)
