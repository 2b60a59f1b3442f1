"""The API reference is what its script makes from today's docstrings."""

import runpy

import pytest
from support.examples import ROOT, examples_in

import napari_cmdnet

PAGE = ROOT / "docs/api.md"


def test_the_page_is_up_to_date():
    pytest.importorskip("griffe")
    render_page = runpy.run_path(str(ROOT / "docs/make_api_reference.py"))["render_page"]
    assert PAGE.read_text("utf-8") == render_page(), "run: python docs/make_api_reference.py"


def test_every_public_name_has_a_heading():
    page = PAGE.read_text("utf-8")
    assert [name for name in napari_cmdnet.__all__ if f"### `{name}`\n" not in page] == []


def test_nothing_on_the_page_is_taken_for_an_example():
    assert examples_in(PAGE) == []
