"""The settings of a run: recipes for new models, and options and presets for fine-tuning.

A recipe's classes are the tables of its TOML file. Nothing here imports torch.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from napari_cmdnet.core.records import Record
from napari_cmdnet.images.pixel_size import MAX_PIXEL_SIZE, MIN_PIXEL_SIZE
from napari_cmdnet.models.card import (
    IMAGENET_COLOURS,
    SOFT_MAXIMUM,
    Architecture,
    ASCNetArchitecture,
    AtPixelSize,
    Card,
    CMDCArchitecture,
    CMDNetArchitecture,
    ContourRadius,
    DeepLabArchitecture,
    FCNArchitecture,
    FixedColours,
    FixedShape,
    Native,
    PostProcessing,
    Share,
    Standardised,
    UNetArchitecture,
)
from napari_cmdnet.training.progress import DEFAULT_SECONDS, MAX_SECONDS

FORMAT_VERSION = 1
IMAGENET_RESNET18 = "timm/resnet18.tv_in1k"
IMAGENET_CONVNEXT = "timm/convnext_tiny.fb_in22k"

_HALOS = {"cmdnet": 160, "unet": 160, "fcn8s": 224, "deeplabv3": 320, "ascnet": 64}
"""For each architecture, the model pixels that a tile reads around itself by default."""
_DEFAULT_STEPS = 2000

Rate = Annotated[float, Field(gt=0, le=1)]
Text = Annotated[str, Field(min_length=1)]

NETWORKS: dict[str, Architecture] = {
    "CMD-Net (glands, large objects)": CMDNetArchitecture(),
    "CMD-Net on ConvNeXt (as glands)": CMDNetArchitecture(backbone="convnext"),
    "ASCNet-14 (nuclei, small objects)": ASCNetArchitecture(depth=14, width=32),
    "ASCNet-7 (smallest)": ASCNetArchitecture(depth=7, width=8),
    "U-Net with CMDC": UNetArchitecture(),
    "DeepLabV3 with CMDC": DeepLabArchitecture(),
    "FCN-8s with CMDC": FCNArchitecture(),
}
"""The architectures that the widget offers, by their titles."""


class DatasetConfig(Record):
    """How one set of annotations is sampled and split."""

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
        folds = int(1 / self.validation + 1e-6) if self.validation else 1
        if self.fold >= folds:
            raise ValueError(f"with this share for validation, the last fold is {folds - 1}")
        return self


class Data(DatasetConfig):
    """A `[[data]]` table: a project, a labelled folder, or a folder for a teacher to label."""

    folder: Text
    validation_folder: Text | None = None
    """In place of a share of `folder`."""
    pixel_size: float | None = Field(default=None, ge=MIN_PIXEL_SIZE, le=MAX_PIXEL_SIZE)
    """In micrometres. It overrides what the files state."""
    channel: int | None = Field(default=None, ge=0)
    partial: bool = False
    """Whether unlabelled pixels are unknown, not background."""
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
    """The `[training]` table: the budget, the learning rates and the first weights."""

    steps: int | None = Field(default=None, ge=1, le=100_000_000)
    seconds: float | None = Field(default=None, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**63)
    crop: int | None = Field(default=None, ge=64, le=2048, multiple_of=32)
    """The side of a crop in model pixels. By default, what suits the network."""
    learning_rate: Rate = 1.5e-3
    """At the peak of the schedule."""
    encoder_learning_rate: Rate | None = None
    rate_learning_rate: Rate | None = None
    """For the layers that compute a rate field. With it, they also have no weight decay."""
    weight_decay: Share = 0.05
    loss: Literal["cross-entropy and dice", "cross-entropy"] = "cross-entropy and dice"
    contour_radius: ContourRadius | None = None
    """By default, what suits the network."""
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
    stochastic_depth: float = Field(default=0, ge=0, le=0.8)
    """The share of crops that skip a ConvNeXt's last block. Earlier blocks are skipped less."""
    checkpoint_seconds: float = Field(default=120, ge=0)
    cuda_graph: bool = False
    """Whether the network's passes are replayed as CUDA graphs."""

    @property
    def max_steps(self) -> int | None:
        """The limit on the steps, or None if only time limits them."""
        if self.steps:
            return self.steps
        return None if self.seconds else _DEFAULT_STEPS


class Augmentation(Record):
    """The `[augmentation]` table: random changes to the crops, each of which is off at 0.

    Crops are always rotated and mirrored.
    """

    zoom: float = Field(default=0.4, ge=0, le=1.5)
    """The greatest change of size, as a natural logarithm."""
    stretch: Share = 0.15
    """The same for the aspect ratio."""
    warp: float = Field(default=6, ge=0, le=32)
    """The size of elastic shifts, in model pixels."""
    colour: float = Field(default=1, ge=0, le=4)
    """Changes of stain, hue and contrast. 1 spans the differences between laboratories."""
    odd_colours: Share = 0
    """The share of crops that get any hue, or none."""
    texture: Share = 0
    """The share that get uneven staining, another gamma, a random filter and noise."""
    pasting: Share = 0
    """The share in which more objects are pasted between the crop's own, so that they touch."""
    glass: Share = 0
    """The share of crops that are partly blanked, so that bare glass is not taken for a lumen."""
    tears: Share = 0
    """The share in which patches between the objects are blanked."""
    freezing: Share = 0
    """The share that is made to look like a frozen section: purple, with holes and cracks."""
    ink: Share = 0
    """The share that get strokes of ink."""
    blur: float = Field(default=0, ge=0, le=8)
    """The greatest σ, in model pixels."""
    coarse: Share = 0
    """The share that look enlarged from an image with pixels up to three times as wide."""


def has_backbone(layout: Architecture) -> bool:
    """Return whether an architecture's encoder can start from ImageNet weights."""
    return isinstance(layout, CMDNetArchitecture | DeepLabArchitecture)


class Recipe(Record):
    """The keys that every kind of recipe has."""

    format_version: Literal[1] = 1
    name: str = Field(min_length=1, max_length=200)
    terms: str = "Those of its training data."


class TrainingRecipe(Recipe):
    """All that decides a new model: its card, its network, its data and its training.

    The annotations settle `sizing`, `normalisation` and `labelling` where they are None.
    """

    objects: str = Field(default="objects", min_length=1, max_length=60)
    summary: str = ""
    limits: str = ""
    halo: int | None = Field(default=None, ge=0, le=512, multiple_of=32)
    mirror: int | None = Field(default=None, ge=0, le=256, multiple_of=32)
    architecture: Architecture = Field(default=CMDNetArchitecture(), discriminator="kind")
    sizing: AtPixelSize | Native | FixedShape | None = Field(default=None, discriminator="kind")
    normalisation: FixedColours | Standardised | None = Field(default=None, discriminator="kind")
    labelling: PostProcessing | None = None
    training: Schedule = Schedule()
    augmentation: Augmentation = Augmentation()
    data: tuple[Data, ...] = ()

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        training = self.training
        has_fixed_input = self.sizing and self.normalisation
        if self.labelling and not self.sizing:
            raise ValueError("[labelling] needs [sizing], which gives its areas their unit")
        if training.pretrained and not has_backbone(self.architecture):
            raise ValueError("training.pretrained needs the architecture cmdnet or deeplabv3")
        if training.parent and training.pretrained:
            raise ValueError("training.parent brings its own encoder, so leave pretrained out")
        if training.parent and not has_fixed_input:
            raise ValueError("training.parent needs [sizing] and [normalisation]")
        for key in ("frozen_stages", "frozen_depthwise"):
            if not getattr(training, key):
                continue
            if not (training.pretrained or training.parent):
                raise ValueError(f"training.{key} needs training.pretrained or training.parent")
            if not isinstance(self.architecture, CMDCArchitecture):
                raise ValueError(f"training.{key} needs a network with an encoder")
        if any(table.teacher for table in self.data) and not has_fixed_input:
            raise ValueError("a teacher needs [sizing] and [normalisation]")
        for key in ("anchor", "imitation"):
            if getattr(training, key) and not training.parent:
                raise ValueError(f"training.{key} needs training.parent")
        if training.imitation and training.cuda_graph:
            raise ValueError("training.imitation does not work with training.cuda_graph")
        return self

    def card(self) -> Card:
        """Return the new model's card, with stand-ins for what the annotations will settle."""
        default_mirror = 32 if isinstance(self.architecture, CMDCArchitecture) else 0
        default_labelling = PostProcessing(
            core_threshold=0.5, contour_threshold=0.5, min_core_area=0, min_area=0
        )
        return Card(
            name=self.name,
            summary=self.summary or f"{self.objects.capitalize()}, trained from scratch",
            objects=self.objects,
            architecture=self.architecture,
            sizing=self.sizing or Native(),
            normalisation=self.normalisation or IMAGENET_COLOURS,
            mirror=default_mirror if self.mirror is None else self.mirror,
            halo=_HALOS[self.architecture.kind] if self.halo is None else self.halo,
            labelling=self.labelling or default_labelling,
            contour_radius=self.training.contour_radius,
            training_data="",
            limits=self.limits,
            terms=self.terms,
        )


def default_recipe(
    layout: Architecture, objects: str, seconds: float, seed: int, from_imagenet: bool
) -> TrainingRecipe:
    """Make a recipe without data, with the learning rates of the bundled models.

    The annotations settle its scale and colours.
    """
    schedule = Schedule().changed(seconds=seconds, seed=seed)
    if isinstance(layout, ASCNetArchitecture):
        schedule = schedule.changed(learning_rate=5e-3, rate_learning_rate=2e-3, weight_decay=0.02)
    elif from_imagenet and isinstance(layout, CMDNetArchitecture) and layout.backbone == "convnext":
        schedule = schedule.changed(
            pretrained=IMAGENET_CONVNEXT, encoder_learning_rate=2e-4, frozen_stages=1
        )
    elif from_imagenet and has_backbone(layout):
        schedule = schedule.changed(pretrained=IMAGENET_RESNET18, encoder_learning_rate=5e-4)
    recipe = TrainingRecipe(name="new", architecture=layout, training=schedule)
    return recipe.changed(objects=objects)


class AuxiliarySchedule(Record):
    """The keys of `[training]` that prompt and lumen models share. They are as in `Schedule`."""

    steps: int | None = Field(default=None, ge=1, le=100_000_000)
    seconds: float | None = Field(default=None, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**63)
    weight_decay: Share = 0.05
    checkpoint_seconds: float = Field(default=120, ge=0)

    @property
    def max_steps(self) -> int | None:
        """The limit on the steps, or None if only time limits them."""
        return Schedule(steps=self.steps, seconds=self.seconds).max_steps


class ScratchOptions(Record):
    """The choices from which the widget makes a recipe for a new model."""

    architecture: Architecture = Field(discriminator="kind", title="Network")
    from_imagenet: bool = Field(
        default=True,
        title="Start from a network trained on photographs",
        description="Downloads up to 180 MB from the Hugging Face hub, once",
    )
    minutes: float = Field(default=30, ge=1, le=MAX_SECONDS // 60, title="Time")
    seed: int = Field(
        default=0,
        ge=0,
        title="Seed",
        description="For the first weights and the choice of crops",
        json_schema_extra={SOFT_MAXIMUM: 999_999},
    )

    def to_recipe(self, objects: str) -> TrainingRecipe:
        """Return the default recipe with these choices, for a kind of object in the plural."""
        return default_recipe(
            self.architecture,
            objects=objects,
            seconds=60 * self.minutes,
            seed=self.seed,
            from_imagenet=self.from_imagenet,
        )


class FineTuneOptions(Record):
    """The checked arguments of `fine_tune`, which describes them."""

    seconds: float | None = Field(default=None, gt=0, le=MAX_SECONDS)
    steps: int | None = Field(default=None, ge=1, le=10_000_000)
    device: str = Field(default="auto", title="Device")
    objects: str | None = Field(
        default=None,
        min_length=1,
        max_length=60,
        title="Objects",
        description="To teach another kind of object, such as nuclei, name it in the plural",
    )
    hold_out: bool = Field(
        default=True,
        title="Hold some out to compare",
        description="Off: learn from everything, without a before and after",
    )
    seed: int = Field(default=0, ge=0)

    @property
    def budget_seconds(self) -> float:
        """The time for the whole call, which is endless if only steps are given."""
        if self.seconds:
            return self.seconds
        return math.inf if self.steps else DEFAULT_SECONDS


@dataclass(frozen=True)
class FineTunePreset:
    """How fast and how far fine-tuning moves a model from its parent."""

    relative_rate: float
    """A weight's peak learning rate, as a share of the size of its layer's weights."""
    bias_rate: float
    """The peak learning rate of biases and other vectors."""
    anchor: float
    """The share of the parent's weights that is blended back, against forgetting."""
    encoder_anchor: float
    """The same in the encoder, where a change costs more of the old skill than it adds new."""
    protected_share: float
    """The share of each encoder layer's input directions along which it may not change."""
    augmentation: Augmentation
    """Only its zoom, stretch and warp are used."""
    miss_weight: float
    """What a missed pixel of an object costs, where the background is annotated too."""
    inner_contour_weight: float
    """How much "no contour" counts inside an object. Masks often merge objects that touch."""


SAME_KIND = FineTunePreset(
    relative_rate=6e-3,
    bias_rate=7e-4,
    anchor=0.15,
    encoder_anchor=0.3,
    protected_share=0.1,
    augmentation=Augmentation(zoom=0.55, warp=4),
    miss_weight=3.0,
    inner_contour_weight=0.3,
)
"""For more of the objects that the parent finds, which it must not forget."""

NEW_TISSUE = replace(SAME_KIND, miss_weight=1.5)
"""For its objects in a tissue where it mostly fails. A high miss weight would swell them there."""

NEW_KIND = FineTunePreset(
    relative_rate=2e-2,
    bias_rate=3e-3,
    anchor=0.0,
    encoder_anchor=0.0,
    protected_share=0.0,
    augmentation=Augmentation(zoom=0.5, warp=4),
    miss_weight=1.0,
    inner_contour_weight=1.0,
)
"""For objects that the parent does not know."""
