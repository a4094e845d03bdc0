"""The documentation's examples run, and its link targets exist.

A page's `python` blocks share a namespace and an empty project directory. A block of any language whose first line is a
comment naming a file is written to that file instead. An `output` block is what the code before it must print.
"""

import re
import runpy
from pathlib import Path
from textwrap import dedent

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

FENCED_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
FILE_COMMENT = re.compile(r"(?:#|--) (\w[\w/-]*\.(?:py|sql|toml|csv|yml))(?::.*)?\n")


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def parse_blocks(page):
    """Returns the language, text and first line number of each fenced block."""
    text = page.read_text("utf-8")
    return [
        (match[1], dedent(match[2]), text.count("\n", 0, match.start(2)) + 1) for match in FENCED_BLOCK.finditer(text)
    ]


def run_page(page, capsys):
    namespace = {"__name__": "__main__"}
    stdout = ""
    for language, text, line in parse_blocks(page):
        if file_comment := FILE_COMMENT.match(text):
            path = Path(file_comment[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text[file_comment.end() :], "utf-8")
        elif language == "python":
            exec(compile("\n" * (line - 1) + text, str(page), "exec"), namespace)
            stdout = capsys.readouterr().out
        elif language == "output":
            assert stdout == text, f"{page.name}, line {line}"


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(block[0] == "python" for block in parse_blocks(page))],
    ids=get_page_id,
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_page(page, capsys)


def test_a_page_writes_its_files_and_fails_on_wrong_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = tmp_path / "page.md"
    page.write_text(
        "```sql\n-- sql/x.sql: a model\nselect 1\n```\n"
        "```python\nfrom pathlib import Path\n```\n"
        "```python\nprint(Path('sql/x.sql').read_text(), end='')\n```\n"
        "```output\nselect 2\n```\n"
    )
    with pytest.raises(AssertionError, match=r"page\.md, line 12"):
        run_page(page, capsys)
    assert (tmp_path / "sql" / "x.sql").read_text() == "select 1\n"


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", FENCED_BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_matches_the_docstrings():
    hook = runpy.run_path(str(ROOT / "docs" / "hooks" / "api_reference.py"))
    assert hook["PAGE_PATH"].read_text("utf-8") == hook["render_page"](), "run `make docs`, and commit api.md"
