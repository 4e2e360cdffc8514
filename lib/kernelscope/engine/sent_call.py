"""Whether a call that was sent to a fresh process is still the user's call.

Not all that decides what a call does can be sent. But a process that autograd refuses to fork can still be forked for
the forward pass, and whatever op that runs, the fresh process must run too.
"""

from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from kernelscope.call.call import Call
from kernelscope.call.sites import Site, from_the_top, intercepted, site_of
from kernelscope.call.subject import Subject
from kernelscope.worker.processes import Processes
from kernelscope.worker.watching import Limits


def _sites(subject: Subject) -> list[Site]:
    sites: dict[Site, None] = {}

    def note(op: Call) -> Any:
        sites[site_of(op, {})] = None
        return op()

    with subject.fresh(exactly=True) as fresh, suppress(Exception), intercepted(note):
        from_the_top(fresh.call)
    return list(sites)


def _sites_when_warm(call: Call) -> list[Site]:
    """The first run may fill a cache, which the fresh process has done by now."""
    subject = Subject.walked(call)
    _sites(subject)
    return _sites(subject)


def missing_op(subject: Subject, processes: Processes, limits: Limits) -> Site | None:
    """The first that only the user's own process runs. None if there is none, or no fork can show it."""
    own = processes.run_in_a_plain_fork(partial(_sites_when_warm, subject.call), limits)
    sent = processes.run(partial(_sites, subject), limits).value if own else None
    if not own or sent is None:
        return None
    # Code that torch generates gets another file name in each process, so the places of each op are only counted.
    missing = Counter(site.op for site in own) - Counter(site.op for site in sent)
    return next((site for site in own if site.op in missing and site not in sent), None)
