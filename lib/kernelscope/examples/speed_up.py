"""For the notebook `speed_up`: a search retold in the order in which it ran."""

from collections.abc import Mapping
from typing import Any

from kernelscope.engine.verdict import percent
from kernelscope.errors import UsageError
from kernelscope.measure.race import beside_busy_cores
from kernelscope.quantities import format_speed, plural
from kernelscope.results.result import Result


def _row(step: Mapping[str, Any]) -> dict[str, Any]:
    parts, of_leader = step["parts"], step["parts_of_leader"]
    outcome = "leads" if step["leader"] == step["change"] else "rejected" if step["objection"] else "behind"
    return {
        # A step may also only take a change away.
        "tries": " + ".join(part for part in parts if part not in of_leader) or step["change"],
        "on_top_of": " + ".join(part for part in parts if part in of_leader),
        "in_place_of": " + ".join(part for part in of_leader if part not in parts),
        "outcome": outcome if step["gain"] else "failed",
        **{name: step[name] for name in ("reason", "gain", "passed", "objection", "difference", "leader")},
    }


def _judgement(row: Mapping[str, Any]) -> str:
    if row["objection"]:
        return f"It is rejected: {row['objection'].rstrip('.')}."
    if not row["passed"]:
        return "Its answer was not judged."
    moved = row["difference"] and f": the outputs move by {percent(row['difference'])} of their largest value"
    return f"The judge passed it{moved or ''}."


def _sentences(row: Mapping[str, Any]) -> str:
    places = [f", {name.replace('_', ' ')} {row[name]}" for name in ("on_top_of", "in_place_of") if row[name]]
    sentences = [f"{row['tries']}{''.join(places)}.", f"Why it was tried: {row['reason']}."]
    if row["gain"]:
        sentences.append(f"In a short timing it is {format_speed(1 / row['gain'])} than the call as given.")
    lead = "It takes the lead." if row["outcome"] == "leads" else f"The leader is: {row['leader']}."
    return " ".join([*sentences, _judgement(row), lead])


def search_steps(result: Result, step: int | None = None) -> Result:
    """The search of `ks.speed_up`, as it stood after that many steps. By default it is whole, with the last race."""
    if not (rows := list(map(_row, result.details.get("history", [])))):
        raise UsageError("This takes a result of ks.speed_up that has tried a change. Of several, give one of .parts.")
    is_whole = step is None or step > len(rows)
    plan = next((row for row in result.rows if row["change"] == result.details.get("change")), None)
    if is_whole:
        leaders = plural(sum(row["outcome"] == "leads" for row in rows), "change")
        if plan:
            end = f"The last race confirmed {plan['change']}, which is {format_speed(plan['ratio'])}."
        else:
            end = "No gain was confirmed." if result.decided else "The search ended undecided, so there is no plan."
        summary = f"In {plural(len(rows), 'step')}, {leaders} took the lead. {end}"
    else:
        summary = f"Step {step} of {len(rows)} tries {_sentences(rows[:step][-1])}"
    details = {
        "inputs": result.details.get("inputs"),
        "steps": len(rows),
        "gain_range": [row["gain"] for row in (*rows, plan) if row and row["gain"]],
        "last_race": plan["gain"] if plan and is_whole else None,
    }
    fields: dict[str, Any] = {"subject": result.subject, "decided": result.decided, "machine": result.machine}
    steps = Result(investigation="search_steps", summary=summary, rows=rows[:step], details=details, **fields)
    return beside_busy_cores(steps) if "busy" in result.details else steps
