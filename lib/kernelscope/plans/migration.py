"""Reading a plan that was saved without a signature, as the first release's were."""

from collections.abc import Mapping
from typing import Any

from kernelscope.call.keywords import defaults_of
from kernelscope.call.transformers import ATTENTION_SETTING
from kernelscope.plans.clones import Function


def _step(step: str, settings: dict[str, Any]) -> dict[str, Any]:
    if step in ("compiled", "frozen"):
        settings = settings | {"freezing": step == "frozen", "dynamic": bool(settings.get("dynamic"))}
        step = "compiled_model" if "model" in settings else "compiled"
    elif settings.get("paths") == [ATTENTION_SETTING.removesuffix("_internal")]:
        settings = settings | {"paths": [ATTENTION_SETTING]}
    return {"step": step, "settings": settings}


def migrated(details: Mapping[str, Any], fn: Function) -> Mapping[str, Any]:
    """The plan of a result in today's form."""
    plan: Mapping[str, Any] = details["plan"]
    if "signature" in plan:
        return plan
    steps = [_step(**step) for step in plan["steps"]]
    keywords = [step["settings"] for step in steps if step["step"] == "with_keyword"]
    defaults = {each["name"]: each["value"] for each in keywords if each["name"] not in defaults_of(fn)}
    return {
        # With a default to fall back on, the proof finds the sizes anew.
        "steps": [step for step in steps if step["step"] != "only_at_shapes" or step["settings"]["otherwise"] is None],
        "function": plan["function"],
        "models": {name: facts for name, facts in plan["models"].items() if not facts["is_argument"]},
        "signature": None,
        "defaults": defaults,
        "budget_bytes": details.get("budget_bytes"),
        "elements": None,
    }
