"""Each fault as a program in plain transformers, and whether that program shows it."""

import textwrap
from typing import Any

from kernelscope.checks.batch.findings import MASK
from kernelscope.checks.sequence.findings import LEAK, STATE
from kernelscope.examples.model_atlas.configs import VOCABULARY
from kernelscope.results.finding import Finding

BUILD = """import torch
from transformers import AutoConfig, AutoModelForCausalLM

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
{keywords}
)
model = AutoModelForCausalLM.from_config(config).eval()
"""

# Rounding in these models is below a tenth of this.
COMPARE = """assert got.shape == expected.shape, f"off by its shape: {got.shape}, not {expected.shape}"
error = (got - expected).abs().max() / expected.abs().max()
assert error < 1e-4, f"off by {error:.2%} of the largest logit"
"""

CHANGED = """other = torch.cat([ids[:, :{kept}], ids[:, {kept}:] - 1], 1)
got, expected = model(other).logits[:, :{kept}], model(ids).logits[:, :{kept}]
"""
CUT = "got, expected = model(ids[:, :{kept}]).logits, model(ids).logits[:, :{kept}]\n"
AFTER = """expected = model(ids).logits
model(torch.randint(4, 99, (2, {after})))
got = model(ids).logits
"""
PIECES = """cache, scores = {{}}, []
for piece in ids.split({pieces}, 1):
    output = model(piece, use_cache=True, **cache)
    cache = {{name: output[name] for name in output if name in ("cache", "past_key_values", "state", "mems")}}
    scores.append(output.logits)
got, expected = torch.cat(scores, 1), model(ids).logits
"""
GENERATE = """pad = getattr(model.config, "pad_token_id", 0) or 0
prompt = torch.nn.functional.pad(ids[:, :{prompt}], ({padding}, 0), value=pad)
mask = (torch.arange(prompt.shape[1]) >= {padding}).long().repeat(2, 1)
output = model.generate(
    prompt, attention_mask=mask, max_new_tokens=5, do_sample=False, eos_token_id=None,{cache}
    forced_eos_token_id=None, suppress_tokens=[0, 1, 2, 3], output_logits=True, return_dict_in_generate=True,
)
got = torch.stack(output.logits, 1)
expected = model(output.sequences[:, {padding}:-1]).logits[:, {prompt} - 1 :]
"""
PADDED = """mask = (torch.arange(12) < 8).long().repeat(2, 1)
got, expected = model(ids * mask, attention_mask=mask).logits[:, :8], model(ids[:, :8]).logits
"""
ALONE = "got, expected = model(ids).logits, torch.cat([model(row[None]).logits for row in ids])\n"


def building(name: str, keywords: dict[str, Any]) -> str:
    # A space inside one keyword is held back, so that no line breaks there.
    words = [f"{name!r},", *(f"{key}={value!r},".replace(" ", "\0") for key, value in keywords.items())]
    lines = textwrap.wrap(" ".join(words), 100, break_long_words=False, break_on_hyphens=False)
    return BUILD.format(keywords=textwrap.indent("\n".join(lines), "    ").replace("\0", " "))


def showing(finding: Finding, longer: int = 0) -> str:
    """What follows the building of the model. Its prompt is `longer` by so many tokens."""
    data = finding.data
    if data["check"] == "batch":
        length, body = 12, PADDED if data["why"] == MASK else ALONE
    elif data["why"] == LEAK:
        is_cut, kept = data["span"][1] == data["kept"][1], data["kept"][1] + longer
        length, body = max(12, data["span"][1]) + longer, (CUT if is_cut else CHANGED).format(kept=kept)
    elif data["why"] == STATE:
        length, body = 12, AFTER.format(after=data["after"])
    else:
        length, pieces = data["span"][1] + longer, [data["pieces"][0] + longer, *data["pieces"][1:]]
        body = PIECES.format(pieces=1 if max(pieces) == 1 else pieces)
        if data["cache"]:
            cache = ' cache_implementation="static",' if data["cache"] == "static" else ""
            body = GENERATE.format(prompt=pieces[0], padding=data["padding"], cache=cache)
    return f"ids = torch.randint(4, {VOCABULARY}, (2, {length}))\n{body}{COMPARE}"


def shows(program: str) -> bool:
    """For a process that may be lost."""
    try:
        exec(program, {})
    except Exception as error:
        return isinstance(error, AssertionError) and str(error).startswith("off by")
    return False
