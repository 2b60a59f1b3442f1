import pytest

from napari_cmdnet.core.text import format_count


@pytest.mark.parametrize(
    ("count", "plural", "expected"),
    [
        (0, "glands", "0 glands"),
        (1, "glands", "1 gland"),
        (2400, "glands", "2,400 glands"),
        (1, "nuclei", "1 nucleus"),
        (1, "held-out images", "1 held-out image"),
        (1, "colonies", "1 colony"),
        (1, "patches", "1 patch"),
        (1, "classes", "1 class"),
        (1, "papillae", "1 papilla"),
        (1, "stroma", "1 stroma"),
    ],
)
def test_a_count_agrees_with_its_noun(count, plural, expected):
    assert format_count(count, plural) == expected
