"""Recipes for those who only choose a network and a time. Nothing here imports torch."""

from napari_cmdnet.models.card import (
    ASCNetLayout,
    CMDNetLayout,
    DeepLabLayout,
    FCNLayout,
    Layout,
    UNetLayout,
)
from napari_cmdnet.training.recipes import (
    IMAGENET_CONVNEXT,
    IMAGENET_RESNET18,
    Schedule,
    TrainingRecipe,
    has_backbone,
)

NETWORKS: dict[str, Layout] = {
    "CMD-Net (glands, large objects)": CMDNetLayout(),
    "CMD-Net on ConvNeXt (as glands)": CMDNetLayout(backbone="convnext"),
    "ASCNet-14 (nuclei, small objects)": ASCNetLayout(depth=14, width=32),
    "ASCNet-7 (smallest)": ASCNetLayout(depth=7, width=8),
    "U-Net with CMDC": UNetLayout(),
    "DeepLabV3 with CMDC": DeepLabLayout(),
    "FCN-8s with CMDC": FCNLayout(),
}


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
