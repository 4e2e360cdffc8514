"""Runs the program of each fault in a saved atlas of models again, at the architecture's own default widths.

    python benchmarks/model_atlas_widths.py reports/latest/model_atlas.json

The widths, heads and scale of the weights are then those of the default config. So that it fits in memory, the
layers, experts and vocabulary stay few, and windows short. kernelscope is never imported.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

import transformers

KEPT = re.compile(r"layer|token_id|vocab|expert|window|group|decoder$|causal|use_cache|language")
CONFIG = re.compile(r"AutoConfig\.for_model\(\n(.*?)\n\)", re.DOTALL)


def at_default_widths(script: str) -> str:
    (given,) = CONFIG.findall(script)
    name, keywords = eval(f"(lambda name, **keywords: (name, keywords))({given})")
    kept = {key: value for key, value in keywords.items() if KEPT.search(key)}
    return script.replace(given, f"{name!r}, **{kept!r}")


def outcome(script: str) -> str:
    try:
        exec(script, {})
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "agrees"


def main(path: str) -> None:
    transformers.logging.set_verbosity_error()
    shown = Counter[bool]()
    for finding in json.loads(Path(path).read_text())["findings"]:
        seen = outcome(at_default_widths(finding["script"]))
        shown[seen.startswith("AssertionError: off by")] += 1
        print(finding["data"]["architecture"], finding["data"]["why"], seen[:120], sep=" | ", flush=True)
    print(f"{shown[True]} of {shown.total()} faults show at the default widths")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
