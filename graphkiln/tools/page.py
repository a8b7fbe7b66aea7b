"""A report as one file of HTML, from the scripts that the service's page uses too."""

import base64
import hashlib
import html
from pathlib import Path

from graphkiln.tools.inspection import Inspection

ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("vendor/dagre.min.js", "dom.js", "charts.js", "layout.js", "graph.js", "report.js")


def _read(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def render(found: Inspection) -> str:
    """The page loads nothing, and runs no script but its own."""
    notice = f"/* {_read('vendor/dagre.LICENSE')} */"
    script, style = "\n".join([notice, *map(_read, (*_SCRIPTS, "file.js"))]), _read("style.css")
    policy = f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}"
    data = found.model_dump_json(exclude_none=True).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{html.escape(found.title)} · graphkiln</title>
<style>{style}</style>
<header class="top"><span class="brand">graphkiln</span></header>
<main id="main"><noscript>This report needs JavaScript.</noscript></main>
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
</html>
"""
