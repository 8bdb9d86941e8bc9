"""The manual and the notebooks say what the product does."""

import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"\d+(?:[.,]\d+)*%?")


def text_of(page):
    return page.read_text(encoding="utf-8")


def links_in(text):
    """Each local link's file and anchor."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def examples_in(page):
    """Each command, and the lines that it is shown to print.

    Left out are the README's two for setting up, which CI runs as they stand, fragments of Python,
    and `console` blocks with no output, which are about the reader's own files.
    """
    for language, block in FENCED.findall(text_of(page)):
        if language == "sh" and "-m venv" not in block:
            yield ["bash", "-eux", "-o", "pipefail", "-c", block], []
        elif language == "python" and block.startswith("import "):
            yield [sys.executable, "-c", block], []
        elif language == "console" and re.search(r"^[^$\n]", block, re.MULTILINE):
            for exchange in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, *shown = exchange.splitlines()
                yield ["bash", "-c", command], shown


def test_the_scenario_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "write_reference.py"))
    assert text_of(script["PAGE"]) == script["page"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in links_in(text_of(page)):
        target = page.parent / (name or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), name


def test_the_readme_lists_every_page():
    table = text_of(README).partition("## Manual")[2]
    assert set(PAGES[1:]) <= {ROOT / name for name, _ in links_in(table)}


def test_the_readmes_figures_are_those_of_the_pages():
    rows = re.findall(r"^\|.*\|(.*)\| \[.*\]\((.*?)[#)]", text_of(README), re.MULTILINE)
    assert rows
    for figures, name in rows:
        assert set(NUMBER.findall(figures)) <= set(NUMBER.findall(text_of(ROOT / name))), name


def test_ci_runs_the_readmes_commands():
    setups = re.findall(r"^python3 -m venv .*$", text_of(README), re.MULTILINE)
    assert len(setups) == 2
    assert all(f"{setup} || exit" in (ROOT / ".ci" / "run").read_text() for setup in setups)


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(examples_in(page))], ids=lambda page: page.name
)
def test_the_examples_on_a_page_work_and_print_what_it_shows(page, tmp_path):
    for folder in ("docs", "tests/importing/traces"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        environment = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PET_MASTER_PORT": str(free.getsockname()[1]),
            "GLOO_SOCKET_IFNAME": "lo",
        }
    for command, shown in examples_in(page):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        output = done.stdout + done.stderr
        # An example with its output may be of a failure.
        assert shown or done.returncode == 0, output
        words = " ".join(output.split())
        assert [line for line in shown if " ".join(line.split()) not in words] == [], output


@pytest.mark.torch
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_saved_with_todays_figures_and_pictures(path):
    import nbformat

    def outputs(notebook):
        return [output for cell in notebook.cells for output in cell.get("outputs", ())]

    def pictures(notebook):
        return sum("image/png" in output.get("data", ()) for output in outputs(notebook))

    def figures(notebook):
        texts = (each.get("text") or each.data["text/plain"] for each in outputs(notebook))
        return NUMBER.findall(" ".join(texts))

    saved = nbformat.read(path, 4)
    fresh = runpy.run_path(str(ROOT / "docs" / "run_notebooks.py"))["executed"](path)
    assert pictures(fresh) == pictures(saved) > 0
    assert figures(fresh) == figures(saved)
