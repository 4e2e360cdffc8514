import re

from support import ROOT, python

BACKWARD = "import torch\ntorch.ones(100_000, requires_grad=True).sin().sum().backward()\n"


def test_the_readmes_example_judges_gradients_after_the_callers_own_backward_pass():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    done = python(f"{BACKWARD}{example}\nprint(result.ok, all(result.parts[0].table['differentiated'].dropna()))")
    assert done.stdout.endswith("True True\n"), done.stdout + done.stderr
