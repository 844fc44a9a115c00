"""Every link in the manual resolves, and so does every page that the source names."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
SOURCE_FOLDERS = "src", "native", "standins", "benchmarks", "tests"
SOURCE_SUFFIXES = ".py", ".h", ".cpp", ".toml", ".html"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Returns the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def resolves(folder, link):
    name, _, anchor = link.partition("#")
    path = folder / name
    return path.exists() and (not anchor or anchors(path).count(anchor) == 1)


def test_every_link_resolves():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            if not resolves(page.parent, page.name + link if link.startswith("#") else link):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| .*?\]\(docs/([\w-]+\.md)\)", prose(ROOT / "README.md"), flags=re.MULTILINE))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_every_page_that_the_source_names_exists():
    files = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in SOURCE_SUFFIXES]
    named = {link for path in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())}
    assert named
    assert not [link for link in named if not resolves(ROOT, link)]
