import re

import pytest

from support import ROOT, python

BACKWARD = "import torch\ntorch.ones(100_000, requires_grad=True).sin().sum().backward()\n"

# A later torch may mend the bug that the README shows, so plain torch says which verdict is the true one.
VERDICTS = """
gradient = lambda: torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]
given = gradient()
model.to(memory_format=torch.contiguous_format)
is_wrong = not torch.allclose(given, gradient(), atol=1e-2 * given.abs().max().item())
said_wrong = any(each.data["as_given"] and each.data["op"] == "instance_norm" for each in result.findings)
print(said_wrong == is_wrong, all(result.parts[0].table["differentiated"].dropna()))
"""


@pytest.mark.slow
def test_the_readmes_example_judges_gradients_after_the_callers_own_backward_pass():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    done = python(BACKWARD + example + VERDICTS)
    assert done.stdout.endswith("True True\n"), done.stdout + done.stderr
