"""`graphkiln rules` and `targets`."""

import dataclasses
import json
from typing import Any

import graphkiln
from graphkiln_cli.arguments import ApiKey, AsJson, CaFile, Server, Timeout
from graphkiln_cli.terminal import counted, say_rows


def rules(as_json: AsJson = False) -> None:
    """List the rules, by the names that reports show and --skip takes."""
    from graphkiln import passes
    from graphkiln.backend import lowering

    listed = [*passes.all_rules(), *lowering.all_rules()]
    if as_json:
        print(json.dumps([{"name": r.name, "summary": r.summary} for r in listed], indent=2))
    else:
        say_rows((rule.name, rule.summary) for rule in listed)


def targets(
    server: Server = None,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """List the targets that start on this host, or those that a service offers."""
    listed: list[dict[str, Any]]
    obstacles: dict[str, str] = {}
    if server:
        with graphkiln.Client(server, api_key=api_key, ca_file=ca_file, timeout=timeout) as client:
            listed = [target.model_dump() for target in client.targets()]
    else:
        from graphkiln.targets import survey

        found, obstacles = survey()
        listed = [{"name": t.name, "fingerprint": dataclasses.asdict(t.fingerprint)} for t in found]
    if as_json:
        print(json.dumps({"targets": listed, "unavailable": obstacles}, indent=2))
        return
    rows = [(target["name"], _describe(target)) for target in listed]
    rows += [("not here", f"{device}: {reason}") for device, reason in obstacles.items()]
    say_rows(rows or [("none", "no worker is running")])


def _describe(target: dict[str, Any]) -> str:
    fingerprint = target["fingerprint"]
    provider = f"{fingerprint.get('provider')} {fingerprint.get('plugin', '')}".strip()
    text = f"{provider}, ONNX Runtime {fingerprint.get('onnxruntime')}"
    return f"{text}, {counted(target['workers'], 'worker')}" if "workers" in target else text
