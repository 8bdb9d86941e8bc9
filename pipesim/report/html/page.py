"""Views as HTML: the report, which is one file that needs no network, and cells of notebooks."""

import re
from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from pipesim.files import write_text
from pipesim.report.html.contents import side_by_side, view_of
from pipesim.report.html.view import ResultView
from pipesim.report.text import printable
from pipesim.results import Result
from pipesim.version import __version__

_MOST_ROWS_IN_A_CELL = 16


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("pipesim.report.html", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["with_code"] = _with_code
    return environment


def _with_code(text: str) -> Markup:
    """Messages put keys and commands between backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def save_report(results: Sequence[Result], path: str | Path) -> None:
    template = _templates().get_template("report.html")
    views = side_by_side(results)
    write_text(path, template.render(views=views, plotly=_plotly, version=__version__))


def _plotly() -> Markup:
    return Markup((files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"))


def cell_html(result: Result) -> str:
    """For front ends that take one piece of HTML."""
    view = view_of(result)
    return _cell(view, _png(view))


def display(result: Result) -> None:
    """The picture is an output of its own, which every viewer of saved notebooks shows."""
    publish = import_module("IPython.display").publish_display_data
    view = view_of(result)
    lines = [view.title, *(f"{fact.label}: {fact.text}" for fact in view.opening)]
    publish({"text/html": _cell(view), "text/plain": printable("\n".join(lines))})
    if png := _png(view):
        publish({"image/png": png, "text/plain": printable(f"<picture of {view.title}>")})


def _cell(view: ResultView, png: str = "") -> str:
    template = _templates().get_template("cell.html")
    return template.render(view=view, png=png, most_rows=_MOST_ROWS_IN_A_CELL)


def _png(view: ResultView) -> str:
    return b64encode(view.picture().encoded("png")).decode() if view.picture else ""
