"""The manual's examples run, its links lead somewhere, and it names every option."""

import inspect
import os
import re
import shutil
import socket
import sys
import tomllib
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer
from support.examples import LANGUAGES, PAGES, ROOT, Reader, examples_in
from support.study import make_study

import napari_cmdnet
from napari_cmdnet.cli import app
from napari_cmdnet.models.bioimageio import can_check
from napari_cmdnet.networks.asc.triton_loading import load_triton

# Their examples package a gland model, or start two clusters.
SLOW_PAGES = ("file-formats.md", "slides.md")
DASK_PORT = "8786"
# Starts the first job that is submitted, on this computer.
SBATCH = """#!/bin/sh
if mkdir "$0.busy" 2>/dev/null; then
    cp "$1" "$0.job"
    bash "$0.job" >/dev/null 2>&1 &
fi
echo "Submitted batch job $$"
"""


def for_pages(pages=PAGES):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def study(tmp_path_factory, sample):
    folder = tmp_path_factory.mktemp("study")
    make_study(folder, sample)
    return folder


@pytest.fixture
def in_study(study, tmp_path, monkeypatch):
    folder = shutil.copytree(study, tmp_path / "study")
    monkeypatch.chdir(folder)
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(folder))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def train_briefly(monkeypatch):
    """For one step, and without the weights that would have to be downloaded."""
    from napari_cmdnet.training import fine_tune, scratch_run, train

    def one_step(function, *arguments, **options):
        call = inspect.signature(function).bind(*arguments, **options)
        return function(**call.arguments | {"steps": 1, "seconds": None})

    # The package keeps each name that it has loaded, so it is patched first.
    for name in ("fine_tune", "train"):
        monkeypatch.setattr(napari_cmdnet, name, partial(one_step, getattr(napari_cmdnet, name)))
    for module, name in ((fine_tune, "fine_tune"), (train, "train")):
        monkeypatch.setattr(module, name, partial(one_step, getattr(module, name)))
    monkeypatch.setattr(scratch_run, "load_encoder", lambda *arguments: None)


def close_windows_at_once(monkeypatch):
    import napari

    monkeypatch.setattr(napari, "run", napari.Viewer.close_all)


def stand_in_for_slurm(monkeypatch, folder):
    import dask.config
    import dask_jobqueue  # noqa: F401 (it registers the settings that are changed here)

    for name, script in (("sbatch", SBATCH), ("scancel", "#!/bin/sh\n")):
        (folder / name).write_text(script, "utf-8")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    monkeypatch.setitem(dask.config.get("jobqueue.slurm"), "scheduler-options", local)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@for_pages([page for page in PAGES if examples_in(page)])
@pytest.mark.usefixtures("in_study", "qapp")
def test_examples_run(page, monkeypatch, tmp_path, pytestconfig):
    if page.name in SLOW_PAGES and not pytestconfig.getoption("--slow"):
        pytest.skip("runs only with --slow")
    port = free_port()
    examples = [one._replace(code=one.code.replace(DASK_PORT, port)) for one in examples_in(page)]
    if sys.platform == "win32":  # which has no SLURM
        examples = [one for one in examples if "SLURM" not in one.code]
    elif any("SLURM" in one.code for one in examples):
        stand_in_for_slurm(monkeypatch, tmp_path)
    train_briefly(monkeypatch)
    close_windows_at_once(monkeypatch)
    if can_check() and find_spec("triton"):  # bioimageio imports it, perhaps after a window
        load_triton()
    reader = Reader(page)
    try:
        reader.follow(examples)
    finally:
        reader.leave()


@for_pages()
def test_no_example_escapes(page):
    examples = examples_in(page)
    assert 2 * len(examples) == page.read_text("utf-8").count("```")
    for language, code in examples:
        assert language in LANGUAGES, code
        assert language != "text" or not re.search(r"^(cmdnet|python|from) ", code, re.M), code


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@for_pages()
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_the_options_of_a_command_are_those_listed(name):
    manual = (ROOT / "docs/command-line.md").read_text("utf-8")
    sections = dict(re.findall(r"^## (.*)\n((?s:.*?))(?=^## |\Z)", manual, re.M))

    def listed(section):
        first_cells = "".join(re.findall(r"^\| (`--.*?) \| ", sections[section], re.M))
        return set(re.findall(r"--[\w-]+", first_cells))

    parameters = typer.main.get_command(app).commands[name].params
    options = {(one.secondary_opts or one.opts)[0] for one in parameters if one.opts[0][0] == "-"}
    shared = re.findall(r"^\| `(--[\w-]+).* \| (.*) \| .* \|$", sections["Shared options"], re.M)
    assert listed(name) | {option for option, where in shared if name in where} == options


def test_every_public_name_is_in_the_manual():
    manual = (ROOT / "docs/python.md").read_text("utf-8")
    assert [name for name in napari_cmdnet.__all__ if f"`{name}" not in manual] == []


def test_the_changelog_begins_with_this_version():
    newest = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert newest == project["version"]


def test_the_workflow_runs_the_readmes_test_command():
    commands = "".join(code for _, code in examples_in(ROOT / "README.md")).splitlines()
    (command,) = (line for line in commands if line.endswith("pytest"))
    assert f"run: {command}\n" in (ROOT / ".github/workflows/tests.yml").read_text("utf-8")
