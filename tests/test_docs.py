import re
import shlex

import pytest

from gputrace.schema.attributes import ATTRIBUTES

from support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(source, id=f"{page.name}-{number}")
    for page in PAGES
    for number, source in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
]


@pytest.mark.parametrize("source", EXAMPLES)
def test_an_example_runs(python, source):
    assert "Traceback" not in python(source).stderr


def test_the_readmes_report_command_reads_what_its_example_recorded(python, cli, tmp_path):
    readme = (ROOT / "README.md").read_text()
    example_then_command = r"^```python\n(.*?)^```.*?^gputrace (report .*?)$"
    source, command = re.search(example_then_command, readme, re.DOTALL | re.MULTILINE).groups()
    python(source)
    cli(*shlex.split(command))
    assert "resnet50" in (tmp_path / "report.html").read_text()


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


def test_every_attribute_is_documented_and_none_is_a_prefix_of_another():
    page, keys = (ROOT / "docs/span-format.md").read_text(), [attribute.key for attribute in ATTRIBUTES]
    assert [key for key in keys if f"`{key}`" not in page] == []
    assert [key for key in keys if any(other.startswith(f"{key}.") for other in keys)] == []
