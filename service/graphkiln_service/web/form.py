"""The controls of the page's form, from the declarations of the options."""

from typing import Any

from graphkiln.options import DECLARED, Option

# Options of the other kinds are dropped as files, or typed as JSON. So is a list without a label.
_KINDS = ("switch", "integer", "number", "text", "shapes")


def controls() -> list[dict[str, Any]]:
    """What `options.js` needs to show an option, read it, and spell it as a flag."""
    return [_control(each) for each in DECLARED.values() if each.flags and _has_control(each)]


def _has_control(option: Option) -> bool:
    return option.kind in _KINDS or (option.kind == "list" and bool(option.control.label))


def _control(option: Option) -> dict[str, Any]:
    is_switch = option.kind == "switch"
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
        "hint": option.control.hint or str(option.default or ""),
        "isProminent": option.control.is_prominent,
    }
