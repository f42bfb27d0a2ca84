"""The manual's examples run, its links lead somewhere, and its lists are complete."""

import dataclasses
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import jax_kiln
from jax_kiln.support.options import Options

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL))


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
def test_a_pages_python_and_then_its_kiln_commands_run(page, tmp_path):
    commands = [line for line in blocks(page, "sh").splitlines() if line.startswith("kiln ")]
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path, "JAX_PLATFORMS": "kiln"}}
    subprocess.check_call([sys.executable, "-c", blocks(page, "python")], **options)
    subprocess.check_call(["sh", "-ec", "\n".join(commands)], **options)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[page]):
        target = (page.parent / name).resolve() if name else page
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
        assert target.exists(), name
        assert anchor in ["", *(each.lower().replace(" ", "-") for each in headings)]


def test_every_option_and_public_name_is_listed():
    options, api = (PAGES[ROOT / "docs" / name] for name in ("options.md", "api.md"))
    listed = re.findall(r"^\| `KILN_(\w+)`", options, re.MULTILINE)
    assert sorted(listed) == sorted(x.name.upper() for x in dataclasses.fields(Options))
    assert sorted(re.findall(r"^\| `(\w+)", api, re.MULTILINE)) == sorted(jax_kiln.__all__)


def test_the_architectures_loop_program_is_real_output(tmp_path):
    page = ROOT / "docs/architecture.md"
    settings = {"KILN_DUMP": str(tmp_path), "KILN_CPU": "avx2", "JAX_PLATFORMS": "kiln"}
    subprocess.check_call([sys.executable, "-c", blocks(page, "python")], env=os.environ | settings)
    (dumped,) = tmp_path.glob("*jit_f/*.loops")
    # How many tasks are worth while depends on the caches.
    real, shown = (
        re.sub(r" +(parallelise|share)\(.*", "", text).splitlines()
        for text in (dumped.read_text(), PAGES[page])
    )
    assert len(real) > 10 and set(real) <= set(shown)
