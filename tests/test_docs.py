import re
from pathlib import Path

import pytest

from tests.helpers import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}
ON_RAY = "distributed.md"  # `tests/real_ray` runs it.
WITH_ORBAX = "orbax.md"  # And `tests/real_orbax` this.


@pytest.mark.parametrize("page", [page for page in BLOCKS if page not in (ON_RAY, WITH_ORBAX)])
def test_the_python_blocks_run_and_print_what_their_comments_say(page, tmp_path):
    assert_keeps_its_promises(page, tmp_path)


def assert_keeps_its_promises(page, folder):
    code = "\n".join(BLOCKS[page])
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", code, re.M)
    assert promised
    assert run_python(code, cwd=folder).splitlines() == promised


def test_the_readmes_example_runs_twice_in_one_folder_and_keeps_both_saves(tmp_path):
    for _ in range(2):
        assert_keeps_its_promises("README.md", tmp_path)
    assert len(list(tmp_path.glob("runs/example/**/task.pkl"))) == 2


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", prose(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", prose(ROOT / "README.md")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}
