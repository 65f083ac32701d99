"""The docs' `python` and `bash` blocks run here. Those marked `py` or `sh` need a trainer or an install."""

import re
import shlex

import pytest

import autoanchor_torch
from autoanchor_torch.cli.main import main
from autoanchor_torch.ops.layers import COCO_ANCHORS
from benchmarks.training import thin_objects
from tests.helpers import ROOT, write_file

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"```(python|bash)\n(.*?)```", re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_documented_examples_run(page, tmp_path, monkeypatch):
    thin_objects.write_dataset(tmp_path, 20, 1)
    write_file(tmp_path / "model.yaml", autoanchor_torch.format_anchors(COCO_ANCHORS))
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, namespace)
        else:
            for line in code.splitlines():
                assert main(shlex.split(line, comments=True)[1:]) == 0, line


def test_documented_links_resolve_to_a_file_and_a_heading():
    for page in PAGES:
        for path, fragment in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if fragment:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert fragment in slugs, f"{page.name}: {path}#{fragment}"
