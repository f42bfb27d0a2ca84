import json
import shutil
import subprocess
import sys
from pathlib import Path

from tools.replay.__main__ import changes

ROOT = Path(__file__).parent.parent
PROGRAM = """func.func @main(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %y = stablehlo.dot %x, %x : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  return %y : tensor<64x64xf32>
}"""


def test_an_edit_to_another_tree_shows_as_the_kernels_that_it_changes(tmp_path):
    tree, corpus = tmp_path / "tree", tmp_path / "corpus"
    for name in "codegen", "hlo", "protos", "runtime", "support":
        shutil.copytree(ROOT / name, tree / name)
    corpus.mkdir()
    (corpus / "product.mlir").write_text(PROGRAM)
    (corpus / "broken.mlir").write_text("nonsense")

    def planned(tree):
        command = [sys.executable, "-P", ROOT / "tools/replay/plan.py", tree, corpus, "avx2"]
        return json.loads(subprocess.check_output(command))

    before, copied = planned(ROOT), planned(tree)
    assert before == copied and "not valid StableHLO" in before["broken"]
    assert not [line for name in before for line in changes(before[name], copied[name])]
    with (tree / "codegen/cpu/target.py").open("a") as file:
        file.write("CpuTarget.suits_tiles = lambda *_: False\n")
    gone, come = changes(before["product"], planned(tree)["product"])
    assert gone.startswith("- ") and "1 x " in gone and "dot_fusion f32[64,64]" in gone
    assert come.startswith("+ ") and "vectorise(" in come
