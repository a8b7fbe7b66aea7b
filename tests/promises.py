"""Compare a public surface with the release's: it may grow, but nothing may change or go."""

import re


def promises(lines):
    """Split a listing into the smallest facts, so that a new field or value changes none of them.

    An indented line belongs to the last line that is not. Each field of `{a: x, b: y}`, each value
    of `Name = a | b`, and each of `enum Name A=0 B=1` is a fact of its own.
    """
    found, owner = set(), ""
    for line in lines:
        if line.startswith(" "):
            line = f"{owner}: {line.strip()}"
        else:
            owner = line
        if match := re.fullmatch(r"(.*) \{(.+)\}", line):
            found |= {f"{match[1]} {field}" for field in match[2].split(", ")}
        elif match := re.fullmatch(r"(\w+ =) (.+)", line):
            found |= {f"{match[1]} {value}" for value in match[2].split(" | ")}
        elif match := re.fullmatch(r"(enum \S+) (.+)", line):
            found |= {f"{match[1]} {value}" for value in match[2].split()}
        else:
            found.add(line)
    return found


def broken(released, current):
    """What the lines `released` promise and the lines `current` do not."""
    return sorted(promises(released) - promises(current))


def assert_kept(snapshot, current):
    lost = broken(snapshot.read_text().splitlines(), current)
    assert not lost, "changed or removed since the release:\n" + "\n".join(lost)
