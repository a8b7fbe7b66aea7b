import pytest

from graphkiln import GraphkilnError
from graphkiln_cli.arguments import read_options


def test_a_file_has_its_options_under_their_own_names_so_that_flags_win(tmp_path):
    (path := tmp_path / "o.yaml").write_text(
        "Threads: 2\nkeep: [007, 1.10]\nskip:\nno-verify: true"
    )
    assert read_options(path) == {"threads": 2, "keep": ["007", "1.10"], "verify": False}


@pytest.mark.parametrize(
    "text",
    [
        "```yaml\nplace:\n  Conv: cpu\n```\n",
        "place:\n\xa0\xa0Conv:\xa0cpu\n",
        "place:\n\tConv: cpu\n",
        '// Note: pins\n{\n\t"place": {"Conv": "cpu"},\n}',
    ],
)
def test_what_editors_and_web_pages_add_is_passed_over(tmp_path, text):
    (path := tmp_path / "options").write_text(text, encoding="utf-8")
    assert read_options(path) == {"place": {"Conv": "cpu"}}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("threads: many", "option 'threads'"),
        ("traget: cpu", "did you mean 'target'"),
        ("Keep: z", "'keep' is given twice"),
    ],
)
def test_a_fault_names_the_file_and_the_line(tmp_path, line, cause):
    (path := tmp_path / "o.yaml").write_text(f"keep: y\n{line}\n")
    with pytest.raises(GraphkilnError, match=f"o.yaml, line 2: .*{cause}"):
        read_options(path)
