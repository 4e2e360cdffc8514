"""The changes worth trying on a call, by its profile, and why each of the other well-known ones is not."""

import ctypes
import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch.optim import Optimizer

from kernelscope.call.texts import texts_of
from kernelscope.call.transformers import ATTENTION_SETTING
from kernelscope.engine.examination import Examination
from kernelscope.measure import machine
from kernelscope.measure.devices import is_gpu
from kernelscope.measure.heap import KEEPING_FREED_MEMORY, has_glibc
from kernelscope.optimize.search import KnobChoices
from kernelscope.optimize.speed_up import layouts
from kernelscope.optimize.speed_up.batches import batch_changes
from kernelscope.optimize.speed_up.layouts import INPUT, STORAGE, WEIGHTS
from kernelscope.optimize.speed_up.structure import Structure, find_structure
from kernelscope.optimize.splits import BATCH
from kernelscope.optimize.trial_probes import Cost
from kernelscope.plans import edits, steps
from kernelscope.plans.models import models_in, named_in
from kernelscope.plans.plan import Step
from kernelscope.profile.changed_call import THREADS, Change, threads_change
from kernelscope.profile.layouts.trace import Trace
from kernelscope.quantities import format_seconds, plural
from kernelscope.results.result import Result
from kernelscope.results.values import Named
from kernelscope.versions import COMPILED_CALLS_SINCE, has_torch
from kernelscope.worker.watching import IN_PROCESS_VARIABLE

CHUNKS, COMPILER, KERNELS = "chunk size", "compiler", "kernel"

# The compiler chooses these for itself.
LEFT_TO_THE_COMPILER = {WEIGHTS, STORAGE}

# A change to ops that take less of the time cannot gain more than the noise.
MIN_SHARE = 0.05

# Entering compiled code takes about half of this.
MIN_COMPILED_SECONDS = 100e-6

# A call that holds less stays in the cache as it is.
CACHE_BYTES = 4 * 2**20

ATTENTION = "scaled_dot_product_attention"

GPU_ATTENTION = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION")

# Why a change that works on a copy of the weights is left out.
USES_GRADIENTS = "the call computes gradients, and this is for inference."
KEEPS_A_GRAPH = "the call returns or stores an autograd graph. For inference, run it under torch.no_grad()."
WRITES_WEIGHTS = "the call writes to its weights or buffers, as a batch norm does outside eval mode."


class Catalogue:
    """`axes` are in the order in which to try them, by the share of the time that each can affect."""

    def __init__(self, examination: Examination, recording: Trace, cost: Cost, is_lossy: bool) -> None:
        self.is_lossy = is_lossy
        self.trimming: list[Change] = []  # they change the outputs under the padding, which was not allowed
        self.examination, self.recording, self.cost = examination, recording, cost
        self.subject = subject = examination.subject
        self.named, behavior = named_in(subject.reached), subject.behavior
        self.takes_texts = bool(texts_of(subject.call))
        self.not_tried: dict[str, str] = {}
        self._axes: list[tuple[float, KnobChoices]] = []
        probe = partial(find_structure, subject)
        self.structure = (examination.runner.run(probe).value if self.named else None) or Structure()
        self.keeps_graph = behavior.returns_graph or self.structure.stores_a_graph
        computes_gradients = bool(behavior.accumulates or recording.shares.get("grad"))
        self.uses_gradients = self.keeps_graph or computes_gradients
        # The code may train in some calls only, as an agent that learns at every fourth step does.
        self.may_train = not subject.reached.mentioned.isdisjoint({"backward", "grad"})
        self.makes_a_graph = any(op.makes_graph for op in recording.ops)
        self.wastes_a_graph = self.makes_a_graph and not (self.uses_gradients or self.may_train)
        writes = any(operand.path in behavior.written for operand in subject.with_role("parameter", "buffer"))
        reasons = [KEEPS_A_GRAPH] * self.keeps_graph + [WRITES_WEIGHTS] * writes
        self.why_not_copied = USES_GRADIENTS if computes_gradients else " Also, ".join(reasons)
        self.inference = (Step(steps.without_autograd),) if self.wastes_a_graph else ()

    @property
    def axes(self) -> list[KnobChoices]:
        return [axis for _, axis in sorted(self._axes, key=lambda pair: -pair[0])]

    def _add(self, name: str, share: float, changes: Iterable[Change]) -> None:
        choices = tuple(map(self._keeping_outputs, changes))
        if choices:
            self._axes.append((share, KnobChoices(name, (None, *choices))))

    def _keeping_outputs(self, change: Change) -> Change:
        if change.layout == "channels_last" and self.cost.has_planar_images:
            return replace(change, steps=(*change.steps, Step(steps.with_contiguous_outputs)))
        return change

    def _share(self, *words: str) -> float:
        return self.recording.share(lambda op: any(word in op.site.op for word in words))

    def gather(self, check_batch: Callable[[], Result], chunk_size: int | None, has_denormals: bool) -> None:
        self._autograd()
        self._denormals(has_denormals)
        if chunk_size:
            step = Step(steps.with_keyword, name="chunk_size", value=chunk_size)
            self._add(CHUNKS, 1, [Change(f"chunks of {chunk_size:,}", CHUNKS, (step,), f"chunk_size = {chunk_size}")])
        self._batches(check_batch)
        self._layouts()
        self._attention()
        self._optimizers()
        self._kernels()
        self._threads()
        self._allocator()

    def _allocator(self) -> None:
        if self.cost.peak_bytes >= CACHE_BYTES and not is_gpu(self.subject.device) and has_glibc():
            self.not_tried["keeping freed memory"] = (
                "it is a setting of the whole process, and these times already leave out the page faults that it "
                f"saves. To try it, start Python with {KEEPING_FREED_MEMORY}."
            )

    def _autograd(self) -> None:
        if self.wastes_a_graph:
            self._add("autograd", 2, [Change("no autograd", "autograd", self.inference, "with torch.no_grad(): ...")])
        elif self.keeps_graph:
            self.not_tried["no autograd"] = "the call returns or stores a graph, which you may need."
        elif self.makes_a_graph and not self.uses_gradients:
            self.not_tried["no autograd"] = "your code has a backward pass. If this call never gets there, use no_grad."

    def _denormals(self, has_denormals: bool) -> None:
        if not has_denormals:
            self.not_tried["flushing denormals"] = "no op was found to be slowed by them."
        elif hasattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel"):
            line = "torch.set_flush_denormal(True)  # before any other op, so that every thread gets it"
            self._add("denormals", 2, [Change("flush denormals", "denormals", (Step(steps.flushing_denormals),), line)])
        else:
            self.not_tried["flushing denormals"] = "this build of torch cannot set it on every thread."

    def _batches(self, check_batch: Callable[[], Result]) -> None:
        may_be_padded = self.takes_texts or any("mask" in each.name for each in self.subject.arguments)
        if self.cost.peak_bytes < CACHE_BYTES and not may_be_padded:
            self.not_tried["a smaller batch"] = "the call's tensors already fit in the cache."
            return
        changes, reasons = batch_changes(self.examination, check_batch)
        self.trimming = [change for change in changes if change.padded and not self.is_lossy]
        self._add(BATCH, 1, [change for change in changes if change not in self.trimming])
        self.not_tried |= reasons

    def _folding(self) -> list[Change]:
        def folded(name: str, **layout: str) -> Change:
            plan = [Step(edits.folding_norms, model=m, pairs=p, **layout) for m, p in self.structure.foldable.items()]
            return Change(name, WEIGHTS, (*plan, *self.inference), layout=layout.get("layout", ""))

        name = f"{plural(sum(map(len, self.structure.foldable.values())), 'batch norm')} folded"
        return [folded(name), folded(f"{name} into channels_last weights", layout="channels_last")]

    def _layouts(self) -> None:
        subject, recording = self.subject, self.recording
        self._add(INPUT, 0.9, layouts.input_changes(subject, recording))
        weights, storage = list(layouts.weight_changes(subject)), list(layouts.storage_changes(subject, recording))
        has_norms = bool(self._share("batch_norm"))
        if self.why_not_copied:
            wanted = {"channels_last weights": weights, "transposed weights": storage, "folding batch norms": has_norms}
            self.not_tried |= {name: self.why_not_copied for name, applies in wanted.items() if applies}
            return
        if has_norms and not self.structure.foldable:
            self.not_tried["folding batch norms"] = "none in eval mode follows a plain convolution."
        folding = self._folding() if self.structure.foldable else []
        self._add(WEIGHTS, min(0.8, self._share("conv", "norm")), weights + folding)
        self._add(STORAGE, min(0.8, recording.share(lambda op: op.multiplies)), storage)

    def _attention_backends(self) -> list[str]:
        """On the CPU, torch takes its only other kernel wherever it can."""
        return ["MATH", *(GPU_ATTENTION if is_gpu(self.subject.device) else ())]

    def _attention(self) -> None:
        changes, share = [], self._share(ATTENTION)
        if share >= MIN_SHARE:
            for backend in self._attention_backends():
                step = Step(steps.with_attention, backend=backend)
                changes.append(Change(f"the {backend} attention kernel", "attention", (step,)))
        elif share:
            self.not_tried["another attention kernel"] = f"attention takes only {share:.1%} of the time."
        for name, model in models_in(self.named).items():
            is_eager = getattr(getattr(model, "config", None), "_attn_implementation", None) == "eager"
            if is_eager and getattr(model, "_supports_sdpa", False):
                step = Step(edits.with_attribute, model=Named(name), paths=[ATTENTION_SETTING], value="sdpa")
                line = f'{name}.set_attn_implementation("sdpa")'
                changes.append(Change(f"sdpa attention in {name}", "attention", (step,), line))
        self._add("attention", max(share, MIN_SHARE), changes)

    def _optimizers(self) -> None:
        optimizers = {name: each for name, each in self.named.items() if isinstance(each, Optimizer)}
        for name, optimizer in optimizers.items() if self.subject.behavior.accumulates else ():
            offered = inspect.signature(type(optimizer)).parameters
            kinds = [kind for kind in ("fused", "foreach") if kind in offered and not optimizer.defaults.get(kind)]
            if optimizer.defaults.get("fused") or not kinds:
                self.not_tried[f"a fused or foreach {name}"] = "it is fused already, or has no such form."
                continue
            step = partial(Step, edits.with_optimizer, optimizer=Named(name))
            line = f"{name} = torch.optim.{type(optimizer).__name__}(..., {{}}=True)"
            changes = [Change(f"{kind} {name}", name, (step(kind=kind),), line.replace("{}", kind)) for kind in kinds]
            self._add(name, 0.5, changes)

    def _kernels(self) -> None:
        share = self.recording.share(lambda op: op.has_own_kernel)
        if share >= MIN_SHARE:
            self._add(KERNELS, share, [Change("kernelscope's kernels", KERNELS, (Step(steps.with_own_kernels),))])
        else:
            reason = f"small matrix products and uint8 resizes take {share:.0%} of the time."
            self.not_tried["kernelscope's kernels"] = reason

    def _threads(self) -> None:
        if is_gpu(self.subject.device):
            return
        cores, own = machine.usable_cores(), torch.get_num_threads()
        changes = map(threads_change, sorted({1, max(1, cores // 2), cores} - {own}))
        # With more threads than a container's quota allows, every other timing would be of that.
        self._add(THREADS, 3 if own > cores else 0, changes)

    def _why_not_compile(self) -> str:
        if self.subject.is_compiled:
            return "the call is compiled already."
        if not has_torch(COMPILED_CALLS_SINCE):
            return f"this needs torch {COMPILED_CALLS_SINCE} or later."
        if not self.examination.runner.has_worker:
            return f"with {IN_PROCESS_VARIABLE} set, it would fill your own process's compile caches."
        if self.recording.tensor_ops < 2:
            return "the call has no two ops to fuse."
        if self.cost.seconds < MIN_COMPILED_SECONDS:
            return f"a call takes only {format_seconds(self.cost.seconds)}, as does entering compiled code."
        return ""

    @property
    def repeated_model(self) -> tuple[Named, int] | None:
        """A model that is best compiled without the loop, training step or tokenizer around it, and its calls."""
        if len(self.structure.calls) != 1:
            return None
        ((model, calls),) = self.structure.calls.items()
        return (model, calls) if calls > 1 or self.subject.behavior.accumulates or self.takes_texts else None

    def compilers(self, *, has_many_sizes: bool) -> list[Change]:
        """The likelier to win comes first."""
        if reason := self._why_not_compile():
            self.not_tried["torch.compile"] = reason
            return []
        model, calls = self.repeated_model or (None, 1)
        is_dynamic = has_many_sizes or calls > 1 or self.takes_texts
        settings = {**({"model": model} if model else {}), **({"dynamic": True} if is_dynamic else {})}
        step = partial(Step, edits.compiled_model if model else steps.compiled, **settings)
        plain = Change("torch.compile", COMPILER, (step(), *self.inference))
        if not self.subject.with_role("parameter"):
            return [plain]
        if any(weight.values.is_inference() for weight in self.subject.with_role("parameter", "buffer")):
            self.not_tried["torch.compile with freezing"] = "the model was built under torch.inference_mode()."
            return [plain]
        if self.why_not_copied:
            self.not_tried["torch.compile with freezing"] = self.why_not_copied
            return [plain]
        return [Change("torch.compile with freezing", COMPILER, (step(freezing=True), *self.inference)), plain]

    def lossy(self) -> list[Change]:
        """Without leave, trimming is still timed, so that the result can say what it would gain."""
        if not self.is_lossy:
            self.not_tried["bfloat16"] = "it loses precision. Pass lossy=True to ks.speed_up to try it."
            return self.trimming
        step = Step(steps.in_bfloat16, device=self.subject.device.type)
        return [Change("bfloat16 autocast", "precision", (step,), is_lossy=True)]
