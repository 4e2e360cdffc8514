"""A whole check: does the call give the same answer without oneDNN's kernels?"""

from dataclasses import dataclass

import torch

from kernelscope.engine.checking import Checking
from kernelscope.engine.findings import fault_of, what_happens
from kernelscope.engine.variant import Variant
from kernelscope.results.ledger import When


@dataclass(frozen=True)
class OneDnn(Variant):
    enabled: bool = True  # the defaults are the reference

    def settings(self):
        return torch.backends.mkldnn.flags(enabled=self.enabled)

    @property
    def name(self):
        return "with oneDNN" if self.enabled else "without oneDNN"


class OneDnnCheck(Checking):
    name, title, noun = "onednn", "other kernels", "comparison"

    @staticmethod
    def why_not(subject):
        return "" if subject.device.type == "cpu" else "oneDNN runs only on the CPU."

    def explore(self):
        self.learn_gradients(OneDnn())
        if self.main_reference(OneDnn()):
            self.search.run([OneDnn(enabled=False)])

    def faults(self):
        return [
            fault_of(
                self.name,
                self.examination,
                group,
                When.OTHER_MODE,
                summary=what_happens(self.subject, self.examination.name, group.smallest.verdict, "without oneDNN"),
                advice="Compare that op's two kernels.",
            )
            for group in self.search.groups
        ]
