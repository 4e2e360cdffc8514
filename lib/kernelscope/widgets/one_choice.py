"""One choice of layouts or sizes for a call's tensors, as a widget's controls make it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.checks.layouts import variants
from kernelscope.checks.layouts.catalogue import AS_GIVEN, CONTIGUOUS, LAYOUTS
from kernelscope.checks.layouts.check import LayoutsCheck
from kernelscope.checks.layouts.variants import Laid
from kernelscope.engine.dimensions.resizing import Axis, Cut, Resized
from kernelscope.engine.examination import Examination, allowance_of, examine
from kernelscope.engine.observation import workable
from kernelscope.engine.observe import FORWARD, observe
from kernelscope.engine.placement import Geometry, contiguous
from kernelscope.engine.variant import Ref
from kernelscope.errors import UsageError
from kernelscope.measure.race import THAT_IS_ON_ONE_THREAD, on_one_thread
from kernelscope.measure.statistics import Ratio
from kernelscope.profile.changed_call import Change, Changed
from kernelscope.profile.layouts.layout_costs import RUNS, SECONDS, race_of
from kernelscope.quantities import format_seconds, join_words, plural
from kernelscope.results.finding import Untested
from kernelscope.results.ledger import Fault, When
from kernelscope.results.result import Result

CHOSEN, AS_PASSED = "as chosen", "as you passed it"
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


class OneChoice(LayoutsCheck):
    """With the tensors at the `chosen` paths in those layouts, and the others as they were given."""

    def __init__(self, examination: Examination, chosen: Mapping[str, str]) -> None:
        super().__init__(examination)
        self.chosen, shapes = chosen, {path: tuple(each.values.shape) for path, each in self.subject.operands.items()}
        if any(path not in shapes or name not in layouts_for(shapes[path]) for path, name in chosen.items()):
            raise UsageError("The call's tensors have changed since these controls were made. Run this cell again.")
        self.geometries = {path: layouts_for(shapes[path])[name] for path, name in chosen.items()}
        laid = dict(variants.as_given(self.subject).geometries)
        laid |= {Ref("tensor", path): geometry for path, geometry in self.geometries.items()}
        unusual = [(ref, geometry) for ref, geometry in laid.items() if geometry != contiguous(shapes[ref.path])]
        self.choice = self._named(variants.all_contiguous(self.subject).with_geometries(CHOSEN, unusual))

    def _named(self, variant: Laid) -> Laid:
        """After the layout of the tensors that it varies, which may be fewer than were chosen."""
        names = {self.chosen.get(ref.path, AS_PASSED if self.chosen else AS_GIVEN) for ref in variant.varied}
        return replace(variant, layout=CHOSEN if len(names) > 1 else next(iter(names), CONTIGUOUS))

    def _plan(self) -> list[Laid]:
        return [self.choice] if self._main_reference(variants.all_contiguous(self.subject)) else []

    def faults(self) -> list[Fault]:
        """Whoever chooses a layout wants to hear of its faults, however rare it is."""
        for group in self.search.groups:
            group.smallest = replace(group.smallest, variant=self._named(group.smallest.variant))
            group.showing = [group.smallest]
        found = super().faults()
        return [replace(each, when=When.ORDINARY) if each.when is When.FAR_FETCHED else each for each in found]


def _in_layouts(chosen: Mapping[str, str], examination: Examination) -> list[Result]:
    check = OneChoice(examination, chosen)
    judged = replace(check.run(), investigation="try_layouts", rows=[])
    if judged.ok and not judged.findings:
        plain = "All tensors are contiguous: nothing to compare."
        judged = replace(judged, summary="It agrees with contiguous tensors." if check.choice.varied else plain)
    fails = any(finding.kind in ("raises", "crash", "hang", "overrun") for finding in judged.findings)
    return [judged if fails or not chosen else _timed(examination, judged, check.geometries)]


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
        for path, value in sorted(outputs.items(), key=lambda output: bool(output[1].isfinite().all()))
    ]
    if more := said[MAX_OUTPUTS_NAMED:]:
        said[MAX_OUTPUTS_NAMED:] = [f"It returns {plural(len(more), 'more tensor')}."]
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
