"""Which set of corrections a prediction belongs to."""

import hashlib

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.project.folder import Subject
from napari_cmdnet.project.predictions import Prediction


def kind_of(objects: str) -> str:
    """A name for a folder. The glands and the nuclei of one image are corrected apart."""
    plain = objects.isascii() and objects.isalpha() and objects.islower() and len(objects) < 30
    return objects if plain else hashlib.sha256(objects.encode()).hexdigest()[:12]


def subject_of(
    first: Prediction, source: ImageSource | None, name: str, objects: str | None = None
) -> tuple[Subject, str]:
    """The image, and the kind of corrections. Each import of labels is a kind of its own.

    `objects` says what labels without a provenance outline, as those of a duplicated layer do.
    A cohort then counts the original or the copy, and not both.
    """
    record, provenance = first.record, first.record.provenance
    if source and source.shape != record.image_shape:
        raise InputError(
            f"The labels have shape {record.image_shape}, but {source.name} has {source.shape}."
        )
    if provenance:
        identity, name, objects = provenance.image_identity, provenance.image, provenance.objects
        kind = kind_of(objects) + "-slide" * record.is_slide
    else:
        digest = hashlib.sha256(repr(record.shape).encode())
        digest.update(first.labels[0][...].data)
        identity = source.identity if source else digest.hexdigest()[:32]
        objects, kind = objects or "objects", f"labels{digest.hexdigest()[:12]}"
    subject = Subject(
        identity=identity,
        name=name,
        shape=record.image_shape,
        pixel_size=provenance.pixel_size if provenance else None,
        plane=tuple(map(int, source.index)) if source else (),
        objects=objects,
        first_run=first.id,
    )
    return subject, kind
