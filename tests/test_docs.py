"""Every code sample in the manual runs. A page's samples share their names, from top to bottom."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch import torchrun

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    script = tmp_path / "samples.py"
    script.write_text(samples(page))
    monkeypatch.chdir(tmp_path)
    if "init_process_group" in samples(page):
        torchrun(script)
    else:
        runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (link or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_builds(tmp_path):
    subprocess.run([sys.executable, ROOT / "docs" / "build_reference.py", tmp_path], check=True)
    assert 'id="MaskedOptimizer.reselect"' in (tmp_path / "flatparam.html").read_text()
