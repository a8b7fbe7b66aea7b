"""A report as one file of HTML, from the scripts that the service's page uses too."""

import base64
import hashlib
import html
import re
from pathlib import Path

from graphkiln.tools.inspection import Inspection

ASSETS = Path(__file__).with_name("assets")
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(.+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|class|const) (\w+))", re.MULTILINE)


def _read(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def _linked(name: str, done: dict[str, str]) -> dict[str, str]:
    """Add the ES module `name` to `done`, after those that it imports, as a function's scope.

    A browser loads no module from a file on disk, and an inline one cannot be imported.
    """
    if name not in done:
        source = _read(name)
        for _, imported in _IMPORT.findall(source):
            _linked(imported, done)
        exported = ", ".join(each for _, each in _EXPORT.findall(source))
        body = _EXPORT.sub(r"\1", _IMPORT.sub(r'const \1 = modules["\2"];', source))
        done[name] = f'modules["{name}"] = (() => {{\n{body}return {{ {exported} }};\n}})();'
    return done


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def render(found: Inspection) -> str:
    """The page loads nothing, and runs no script but its own."""
    notice = f"/* {_read('vendor/dagre.LICENSE')} */"
    modules = ["const modules = {};", *_linked("file.js", {}).values()]
    script = "\n".join([notice, _read("vendor/dagre.min.js"), *modules])
    style = _read("style.css")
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
<script type="module">{script}</script>
</html>
"""
