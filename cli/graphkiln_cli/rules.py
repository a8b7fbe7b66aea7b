"""`graphkiln rules`."""

import json

from graphkiln_cli.arguments import AsJson
from graphkiln_cli.terminal import say_rows


def rules(as_json: AsJson = False) -> None:
    """List the rules, by the names that reports show and --skip takes."""
    from graphkiln import passes
    from graphkiln.backend import lowering

    listed = [*passes.all_rules(), *lowering.all_rules()]
    if as_json:
        print(json.dumps([{"name": r.name, "summary": r.summary} for r in listed], indent=2))
    else:
        say_rows((rule.name, rule.summary) for rule in listed)
