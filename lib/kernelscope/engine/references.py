"""Running variants against a reference, so that no value has to leave the process that made it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic

from kernelscope.call.subject import Subject
from kernelscope.engine.compare import Errors, Expected
from kernelscope.engine.observation import Observation
from kernelscope.engine.observe import Options, observe
from kernelscope.engine.variant import Ref, V
from kernelscope.engine.verdict import Verdict, of_failed_run, of_lost_probe
from kernelscope.worker.runner import Runner

# Each holds as much memory as the call's outputs and gradients. Two sizes in two precisions are in use at a time.
MAX_KEPT = 4

# An observation is two runs and a backward pass.
RUNS = 4

# In a worker, the references that it has made. A new worker makes them again.
_kept: dict[object, Expected] = {}


@dataclass(frozen=True)
class _Recipe(Generic[V]):
    observe: Callable[[Subject, V, Options], Observation]
    subject: Subject
    variant: V
    options: Options

    def run(self) -> Observation:
        return self.observe(self.subject, self.variant, self.options)

    def made(self) -> Expected:
        return Expected.of(self.run())

    def kept(self) -> Expected:
        key = self.subject.behavior, self.variant, self.options
        expected = _kept.pop(key, None)
        while len(_kept) >= MAX_KEPT:
            del _kept[next(iter(_kept))]
        _kept[key] = expected or self.made()
        return _kept[key]

    def outline(self) -> Expected:
        return self.kept().without_values()


@dataclass
class Reference(Generic[V]):
    """The run that variants are held against, with what jittering its inputs has shown so far."""

    variant: V
    options: Options
    expected: Expected
    moved: Errors = field(default_factory=dict)
    broken: set[Ref] = field(default_factory=set)  # jitter gives them another shape, or NaN in other places
    jitter_runs: int = 0

    @property
    def seen(self) -> Observation:
        return self.expected.seen


@dataclass(frozen=True)
class Compared:
    seen: Observation
    errors: Errors


def _compare(recipe: _Recipe[V], reference: Expected | _Recipe[V], same_dtypes: bool) -> Compared:
    expected = reference if isinstance(reference, Expected) else reference.kept()
    if expected.seen.error:  # it ran when it was first made
        return Compared(expected.seen.without_values(), {})
    seen = recipe.run()
    errors = {} if seen.error else expected.errors(seen, same_dtypes=same_dtypes)
    return Compared(seen.without_values(), {ref: each for ref, each in errors.items() if recipe.variant.observes(ref)})


def _forget() -> None:
    _kept.clear()


@dataclass
class References(Generic[V]):
    """A worker keeps the references' values itself. Without one they are kept here, and go to each probe.

    If it `may_drop_gradients`, a reference that raises only in a backward pass of ours is made without that pass.
    """

    subject: Subject
    runner: Runner
    observe: Callable[[Subject, V, Options], Observation] = observe
    may_drop_gradients: bool = False
    made: dict[tuple[V, Options], Reference[V] | Verdict] = field(default_factory=dict)
    without_gradients: dict[V, str] = field(default_factory=dict)  # each such reference, with its exception

    def _recipe(self, variant: V, options: Options, reference: V) -> _Recipe[V]:
        options = replace(options, backward=False) if reference in self.without_gradients else options
        return _Recipe(self.observe, self.subject, variant, options)

    def _made(self, variant: V, options: Options) -> Reference[V] | Verdict:
        recipe = self._recipe(variant, options, variant)
        outcome = self.runner.run(recipe.outline if self.runner.has_worker else recipe.made, runs=RUNS)
        if not (expected := outcome.value):
            return of_lost_probe(outcome)
        failure = of_failed_run(expected.seen)
        is_ours = failure and failure.status == "raises" and failure.backward and options == Options()
        if failure and is_ours and self.may_drop_gradients:
            self.without_gradients[variant] = failure.detail
            return self._made(variant, options)
        return failure or Reference(variant, options, expected)

    def reference(self, variant: V, options: Options = Options()) -> Reference[V] | Verdict:
        """The run of this variant, made once, or the verdict on its failure."""
        if (variant, options) not in self.made:
            self.made[variant, options] = self._made(variant, options)
        return self.made[variant, options]

    def make_again(self, variant: V) -> None:
        """The next comparison with this reference gets a new run of it."""
        if self.runner.has_worker and isinstance(self.made.get((variant, Options())), Reference):
            self.runner.run(_forget)
        else:
            self.made.pop((variant, Options()), None)

    def against(self, reference: Reference[V], variant: V, options: Options) -> Compared | Verdict:
        recipe = partial(self._recipe, reference=reference.variant)
        held = recipe(reference.variant, reference.options) if self.runner.has_worker else reference.expected
        same_dtypes = options.in_float64 == reference.options.in_float64
        outcome = self.runner.run(partial(_compare, recipe(variant, options), held, same_dtypes), runs=2 * RUNS)
        if outcome.value is None:
            return of_lost_probe(outcome)
        if outcome.value.seen.stray_writes:  # it may have gone beyond the guard bands too
            self.runner.renew()
        return of_failed_run(outcome.value.seen) or outcome.value
