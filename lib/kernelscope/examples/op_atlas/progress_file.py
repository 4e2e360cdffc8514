"""The file from which an interrupted atlas goes on. It is a saved result, so `ks.load` opens it too."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelscope.errors import UsageError
from kernelscope.examples.op_atlas.entries import AtlasEntry, Catalogue, checks_in, entries_of
from kernelscope.files import PathLike
from kernelscope.kernels.build import cache_folder
from kernelscope.results.result import load

# Findings made under other values of these may not hold here.
BINDING_FACTS = ("torch", "kernelscope", "system", "cpu_capability", "transformers")


def default_path(patterns: Sequence[str], checks: Sequence[str], machine: Mapping[str, Any]) -> Path:
    key = json.dumps([sorted(patterns), checks, *(machine[fact] for fact in BINDING_FACTS if fact in machine)])
    return cache_folder() / "atlas" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def read(
    catalogue: Catalogue, path: PathLike, checks: Sequence[str], machine: Mapping[str, Any]
) -> dict[str, AtlasEntry]:
    """Nothing for a file that is missing or empty. Any other file than an atlas of this build is refused."""
    file = Path(path).expanduser()
    if not file.exists() or (file.is_file() and not file.stat().st_size):
        return {}
    result = load(path)
    if result.investigation != catalogue.investigation:
        raise UsageError(
            f"{path} holds a result of {result.investigation}, not this atlas's progress. Give another name."
        )
    for fact in BINDING_FACTS:
        if result.machine.get(fact) != machine.get(fact):
            raise UsageError(
                f"{path} was made with {fact} {result.machine.get(fact)}, and this is {machine.get(fact)}. "
                "Give another progress_file."
            )
    noun = catalogue.noun
    named = {row.get(noun) for row in result.rows if isinstance(row.get(noun), str)}
    is_whole = len(named) == len(result.rows) and (not result.rows or bool(checks_in(result.rows)))
    if not is_whole or any(str(finding.data.get(noun)) not in named for finding in result.findings):
        raise UsageError(f"{path} is damaged: its rows and findings do not match. Give another progress_file.")
    if result.rows and (own := checks_in(result.rows)) != list(checks):
        raise UsageError(f"{path} holds the checks {', '.join(own)}. Ask for those, or give another progress_file.")
    return entries_of(result, noun)
