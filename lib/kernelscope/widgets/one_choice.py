"""One choice of layouts or sizes for a call's tensors, as a widget's controls make it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.checks.layouts.catalogue import AS_GIVEN, CONTIGUOUS, LAYOUTS
from kernelscope.checks.layouts.check import OneChoice
from kernelscope.engine.dimensions.resizing import Axis, Cut, Resized
from kernelscope.engine.examination import Examination, allowance_of, examine
from kernelscope.engine.observation import workable
from kernelscope.engine.observe import FORWARD, observe
from kernelscope.engine.placement import Geometry, contiguous
from kernelscope.measure.race import THAT_IS_ON_ONE_THREAD, on_one_thread
from kernelscope.measure.statistics import Ratio
from kernelscope.profile.changed_call import Change, Changed
from kernelscope.profile.layouts.layout_costs import RUNS, SECONDS, race_of
from kernelscope.quantities import format_seconds, join_words
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result

CHOSEN = "as chosen"
MAX_OUTPUTS_NAMED = 4


def layouts_for(shape: tuple[int, ...]) -> dict[str, Geometry]:
    """Those that keep the values, so that a time in one can be held against a time in another."""
    geometries = {layout.name: layout.geometry(shape) for layout in LAYOUTS}
    others = {name: each for name, each in geometries.items() if each and not each.expanded_dims(shape)}
    return {CONTIGUOUS: contiguous(shape), **others}


def _timed(examination: Examination, judged: Result, geometries: Mapping[str, Geometry]) -> Result:
    runner, seconds = examination.runner.apart(), SECONDS / 2 + RUNS * examination.runner.run_seconds
    sets = [Changed(), Changed((Change(CHOSEN, geometries=tuple(geometries.items())),))]
    threads = judged.machine["threads"]
    probe = partial(race_of, examination.subject, sets, min(seconds, runner.allowance.left / 4), threads)
    outcome = runner.run(probe, runs=20, seconds=3 * seconds, confirm=False)
    if not (race := outcome.value):
        return replace(judged, untested=[*judged.untested, Untested("timing", f"the probe {outcome.message}")])
    given, chosen = rows = race.rows()
    speed = f"It is {Ratio.of(chosen).against('the call as given')}, which takes {format_seconds(given['seconds'])}."
    untested = judged.untested
    if race.threads != threads:
        speed, untested = speed + THAT_IS_ON_ONE_THREAD, [*untested, on_one_thread(threads)]
    return replace(judged, summary=f"{judged.summary} {speed}", rows=rows, untested=untested)


def _in_layouts(chosen: Mapping[str, str], examination: Examination) -> list[Result]:
    operands = examination.subject.operands
    geometries = {path: layouts_for(tuple(operands[path].values.shape))[name] for path, name in chosen.items()}
    name = join_words(list(dict.fromkeys(chosen.values()))) or AS_GIVEN
    judged = replace(OneChoice(examination, name, geometries).run(), investigation="try_layouts", rows=[])
    if judged.ok and not judged.findings:
        is_plain = judged.details["is_contiguous"]
        summary = (
            "All tensors are contiguous: nothing to compare." if is_plain else "It agrees with contiguous tensors."
        )
        judged = replace(judged, summary=summary)
    fails = any(finding.kind in ("raises", "crash", "hang", "overrun") for finding in judged.findings)
    return [judged if fails or not chosen else _timed(examination, judged, geometries)]


def try_layouts(call: Call, name: str, chosen: Mapping[str, str]) -> Result:
    """The verdict and the time with these tensors, by their paths, in these layouts. The others stay as given."""
    work = partial(_in_layouts, chosen)
    return examine(call, name, allowance_of(None), work, investigation="try_layouts", by_name=True)[0]


def _outputs(subject: Subject, variant: Resized) -> str:
    seen = observe(subject, variant, FORWARD)
    if seen.error:
        return f"It raises {seen.error}"
    outputs = {ref.path: workable(value) for ref, value in seen.values.items() if ref.kind == "output"}
    said = [
        f"{path} has shape {tuple(value.shape)}{'' if value.isfinite().all() else ', and holds NaN or infinity'}."
        for path, value in list(outputs.items())[:MAX_OUTPUTS_NAMED]
    ]
    return " ".join(said) or "It runs, and returns no tensor."


def _at_size(axes: tuple[Axis, ...], size: int, examination: Examination) -> list[Result]:
    subject, variant = examination.subject.knowing(replays=False), Resized(Cut(axes, size))
    outcome = examination.runner.run(partial(_outputs, subject, variant), runs=4)
    shapes = join_words([f"{each.name} {tuple(variant.of(each).shape)}" for each in subject.arguments])
    summary = f"With {shapes}: {outcome.value or f'it {outcome.message}.'}"
    untested = [Untested("whether that is right", "this is one run. ks.check_empty judges it.")]
    return [examination.result("try_sizes", summary, decided=False, untested=untested)]


def try_size(call: Call, name: str, axes: tuple[Axis, ...], size: int) -> Result:
    """What the call gives with these axes cut or repeated to one size."""
    return examine(call, name, allowance_of(None), partial(_at_size, axes, size), investigation="try_sizes")[0]
