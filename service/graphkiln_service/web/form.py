"""The controls of the page's form, from the declarations of the options."""

from typing import Any

from graphkiln.options import DECLARED, Option

_DROPPED_AS_FILES = "files"


def controls() -> list[dict[str, Any]]:
    """What `options.js` needs to show an option, read it, and spell it as a flag."""
    return [_control(o) for o in DECLARED.values() if o.flags and o.kind != _DROPPED_AS_FILES]


def _control(option: Option) -> dict[str, Any]:
    is_switch, is_listed = option.kind == "switch", option.kind in ("list", "pairs")
    name = (
        option.help.removesuffix(".").partition(". ")[0]
        if is_switch
        else option.name.replace("_", " ")
    )
    return {
        "name": option.name,
        "kind": option.kind,
        "default": option.default,
        "choices": option.choices,
        "flag": option.flags[0],
        "label": option.control.label or name[0].upper() + name[1:],
        "help": option.help,
        "hint": option.control.hint
        or str(option.default or option.metavar or "") + ", ..." * is_listed,
        "isProminent": option.control.is_prominent,
    }
