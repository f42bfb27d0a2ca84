import ast
import configparser
import graphlib
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["support", "protos", "hlo", "codegen", "runtime", "pjrt_c_api_shim", "jax_plugin"]
# Within a package, from the bottom up. Those that share a string do not import each other.
INSIDE = {
    "codegen": [
        "measurements dump analysis c_names binary extensions size_limits", "target",
        "kernel expansions", "loops padding", "cost llvm", "schedule", "families partitioning",
        "fusion integrity host", "passes cpu gpu", "pipeline backend", "compiler", "library",
    ],
    "runtime": [
        "native_calls", "calls", "loading", "distributed tuning", "blueprints", "jobs tickets",
        "program_store", "compiling", "background executables",
        "profiling",
    ],
}  # fmt: skip


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["jax_kiln", *parts]).replace(".jax_plugin", "").removesuffix(".__init__")


def layer_of(name):
    package, folder, *_ = [*name.split("."), ""]
    if package == "jax":
        return "jax_plugin"
    if package != "jax_kiln":
        return None
    return "runtime" if folder == "_native" else folder if folder in LAYERS else "jax_plugin"


def test_imports_point_down():
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for height, layer in enumerate(LAYERS)
        for path in (ROOT / layer).rglob("*.py")
        for name in imports(path)
        if layer_of(name) in LAYERS[height + 1 :]
    ]
    assert upward == []


@pytest.mark.parametrize("package", INSIDE)
def test_imports_point_down_inside_a_package(package):
    heights = {part: n for n, parts in enumerate(INSIDE[package]) for part in parts.split()}
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in (ROOT / package).rglob("[a-z]*.py")
        for name in imports(path)
        if name.startswith(f"jax_kiln.{package}.")
        and (own := path.relative_to(ROOT).parts[1].removesuffix(".py")) != name.split(".")[2]
        and heights[name.split(".")[2]] >= heights[own]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    paths = (path for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))
    modules = {module_name(path): path for path in paths}
    needs = {
        name: {x if x in modules else x.rpartition(".")[0] for x in imports(path)} - {name}
        for name, path in modules.items()
    }
    assert len(modules) > 400
    graphlib.TopologicalSorter(needs).prepare()


def test_the_c_core_reaches_a_gpu_through_one_table_and_the_network_not_at_all(tmp_path):
    def symbols(folder, kind):
        (objects := tmp_path / folder).mkdir()
        sources = (ROOT / "runtime/native" / folder).glob("*.c")
        subprocess.run(["cc", "-std=gnu11", "-c", *sources], cwd=objects, check=True)
        command = ["nm", "--extern-only", kind, "--format=just-symbols", *objects.iterdir()]
        return set(subprocess.check_output(command, text=True).split())

    needed = symbols("core", "--undefined-only")
    assert needed & symbols("cuda", "--defined-only") == {"kiln_gpus"}
    assert needed & symbols("network", "--defined-only") == set()


def test_every_package_is_installed():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    found = {module_name(path) for layer in LAYERS for path in (ROOT / layer).rglob("__init__.py")}
    assert found == set(config["options"]["packages"].split())


def test_every_pass_has_a_test_file():
    passes = {(x.parent.name, x.stem) for x in (ROOT / "codegen/passes").glob("*/[a-z]*.py")}
    tested = {(x.parent.name, x.stem) for x in (ROOT / "tests/codegen/passes").glob("*/test_*.py")}
    assert passes and {(phase, f"test_{name}") for phase, name in passes} == tested
