"""A whole check: does the call give the same answer without oneDNN's kernels?"""

from dataclasses import dataclass, replace
from functools import partial

import torch

from kernelscope.call.sites import Site, at_site
from kernelscope.engine.checking import Checking
from kernelscope.engine.variant import Plain, Variant


def with_onednn(op):
    with torch.backends.mkldnn.flags(enabled=True):
        return op()


@dataclass(frozen=True)
class OneDnn(Variant):
    enabled: bool = True  # the defaults are the reference
    except_at: Site | None = None  # the remedy

    def settings(self):
        return torch.backends.mkldnn.flags(enabled=self.enabled)

    def run(self, subject, call):
        return partial(at_site, self.except_at, subject.module_names, with_onednn, call) if self.except_at else call

    def plain(self):
        return Plain(within=f"torch.backends.mkldnn.flags(enabled={self.enabled})")

    @property
    def name(self):
        return "with oneDNN" if self.enabled else "without oneDNN"


class OneDnnCheck(Checking):
    """Hold the call without oneDNN's kernels against the call with them."""

    name, title, noun = "onednn", "other kernels", "comparison"

    @staticmethod
    def why_not(subject):
        return "" if subject.device.type == "cpu" else "oneDNN runs only on the CPU."

    def explore(self):
        self.learn_gradients(OneDnn())
        if self.main_reference(OneDnn()):
            self.search.run([OneDnn(enabled=False)])

    def remedies(self, group):
        if site := group.place and group.place.site:
            yield f"Turn oneDNN on around {site.op}.", replace(group.smallest.variant, except_at=site)
