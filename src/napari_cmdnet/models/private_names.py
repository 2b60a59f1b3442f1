"""Take the names of training images, which may be patients' names, off a model's card."""

import re

# Fine-tuning up to release 0.2.0 wrote "40 glands in 2 images (a.tif, b.tif). Before that: ...".
_LISTED_NAMES = re.compile(r"(in [\d,]+ images?) \(.*?\)(?=\. Before that: )", re.DOTALL)


def without_image_names(training_data: str) -> str:
    """A card's account of its training data, with the numbers of images but not their names."""
    return _LISTED_NAMES.sub(r"\1", training_data)
