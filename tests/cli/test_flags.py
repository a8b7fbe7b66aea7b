"""From the words of a command line to options."""

import pytest
import typer

from graphkiln import GraphkilnError
from graphkiln_cli.flags import given_options, with_option_flags


def options_of(line):
    app, found = typer.Typer(add_completion=False), {}

    @app.command()
    @with_option_flags
    def command(**flags):
        found.update(given_options(flags))

    app(line.split(), standalone_mode=False)
    return found


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("", {}),
        ("--no-native --verify --tune", {"native": False, "verify": True, "tune": True}),
        ("--error-metric kl --error-metric y:l2", {"error_metric": ["kl", "y:l2"]}),
        ("--threads 0 --max-error 0.5", {"threads": 0, "max_error": "0.5"}),
        ("--skip a --skip b --place a=b=cpu", {"skip": ["a", "b"], "place": {"a=b": "cpu"}}),
        ("--overwrite-input-shape x:1,2", {"input_shapes": {"x": [1, 2]}}),
    ],
)
def test_only_what_is_given_is_an_option(line, options):
    assert options_of(line) == options


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--provider-option a", "--provider-option: expected NAME=VALUE"),
        ("--place a=cpu --place a=cuda", "--place: 'a' is given twice"),
    ],
)
def test_a_bad_pair_names_its_flag(line, cause):
    with pytest.raises(GraphkilnError, match=cause):
        options_of(line)
