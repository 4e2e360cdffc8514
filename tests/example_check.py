"""A whole check: does the call give the same answer without oneDNN's kernels?"""

from dataclasses import dataclass

import torch

from kernelscope.checks.registry import Check
from kernelscope.engine.checking import Checking, retests
from kernelscope.engine.findings import finding_of, what_happens
from kernelscope.engine.gradients import with_gradients
from kernelscope.engine.judge import Judge
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.variant import Variant


@dataclass(frozen=True)
class OneDnn(Variant):
    enabled: bool = True  # the defaults are the reference

    def settings(self):
        return torch.backends.mkldnn.flags(enabled=self.enabled)

    @property
    def name(self):
        return "with oneDNN" if self.enabled else "without oneDNN"


class OneDnnCheck(Checking):
    investigation, title, noun = "check_onednn", "other kernels", "comparison"

    def explore(self):
        self.judge.subject, self.untested = with_gradients(self.subject, self.runner, OneDnn())
        if self.main_reference(OneDnn()):
            self.search.run([OneDnn(enabled=False)])

    def findings(self):
        return [
            finding_of(
                "onednn",
                self.examination,
                fault.smallest,
                fault.place,
                summary=what_happens(self.subject, self.examination.name, fault.smallest.verdict, "without oneDNN"),
                advice="Compare that op's two kernels.",
                script=Script(why_not="this check writes none"),
            )
            for fault in self.search.faults
        ]


ONEDNN = Check(
    name="onednn",
    title=OneDnnCheck.title,
    investigation=OneDnnCheck.investigation,
    why_not=lambda subject: "" if subject.device.type == "cpu" else "oneDNN runs only on the CPU.",
    run=lambda examination: OneDnnCheck(examination, Judge(examination.subject, examination.runner)).run(),
    retests=retests,
    weight=1,
)
