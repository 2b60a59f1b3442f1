"""Put a study's images in order for review, and say what is remarkable about each."""

from collections.abc import Sequence

from napari_cmdnet.core.text import natural_order
from napari_cmdnet.measurement.quality_flags import LOW_CONFIDENCE, flag_outliers
from napari_cmdnet.study.image_list import ImageList
from napari_cmdnet.study.records import State, StudyImage

_STATES_IN_ORDER = (State.TO_REVIEW, State.NOT_SEGMENTED, State.DONE)


def worst_first(study: ImageList) -> list[StudyImage]:
    """Order the images by how much they need a look. Failures come first, and what is done last."""

    def need(image: StudyImage) -> tuple[bool, int, float]:
        status = image.status
        return not status.error, _STATES_IN_ORDER.index(image.state), -status.severity

    return sorted(by_name(study), key=need)


def by_name(study: ImageList) -> list[StudyImage]:
    """Order the images by the names of their files."""
    return sorted(study.images, key=lambda image: natural_order(image.name.casefold()))


def by_group(study: ImageList) -> list[StudyImage]:
    """Order the images by their group, and within it by name."""
    return sorted(by_name(study), key=lambda image: natural_order(study.group_of(image).casefold()))


def list_flags(study: ImageList) -> dict[StudyImage, list[str]]:
    """Return each image's own flags, followed by the ways in which it differs from its group.

    The model's doubt no longer matters once the user has reviewed an image.
    """
    images = study.images
    figures = [image.status.figures for image in images]
    outliers = flag_outliers(figures, [study.group_of(image) for image in images])
    flags = {}
    for image, unusual in zip(images, outliers, strict=True):
        settled = (LOW_CONFIDENCE,) if image.state is State.DONE else ()
        flags[image] = [flag for flag in (*image.status.flags, *unusual) if flag not in settled]
    return flags


def next_to_review(images: Sequence[StudyImage], current: StudyImage | None) -> StudyImage | None:
    """Return the first image after `current` that is to be reviewed, going round to the start."""
    place = images.index(current) if current in images else -1
    others = (*images[place + 1 :], *images[: max(place, 0)])
    return next((image for image in others if image.state is State.TO_REVIEW), None)
