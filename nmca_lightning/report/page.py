"""One HTML page that needs no other file, no network and no script."""

import base64
import io
import json
from typing import Any

import jinja2
from matplotlib.figure import Figure

from nmca_lightning._notices import percentage
from nmca_lightning.evidence import LEVEL
from nmca_lightning.plots.layout import MAX_COMPONENTS, quiet_fonts, short_name
from nmca_lightning.progress import Progress
from nmca_lightning.report.analysis import Analysis
from nmca_lightning.report.figures import report_figures
from nmca_lightning.report.verdict import correlation_text, p_text

# Drawn finer than it is shown, to stay sharp on dense screens.
_DRAWN_DPI, _SHOWN_DPI = 144, 96


def _image(figure: Figure) -> dict[str, Any]:
    file = io.BytesIO()
    with quiet_fonts():
        figure.savefig(file, format="png", dpi=_DRAWN_DPI)
    width, height = (round(side * _SHOWN_DPI) for side in figure.get_size_inches())
    return {"data": base64.b64encode(file.getvalue()).decode(), "width": width, "height": height}


def render_page(analysis: Analysis) -> str:
    """The report as HTML, in which every name is escaped."""
    images = {}
    with Progress("Drawing") as bar:
        for name, figure in report_figures(analysis).items():
            bar.detail = name.replace("_", " ")
            images[name] = _image(figure)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("nmca_lightning", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        r=correlation_text,
        p=p_text,
        percent=percentage,
        short=short_name,
        literal=lambda value: json.dumps(value, ensure_ascii=False),
    )
    return templates.get_template("page.html").render(
        **analysis.summary,
        images=images,
        level=LEVEL,
        drawn=MAX_COMPONENTS,
        recorded=analysis.recordings is not None,
    )
