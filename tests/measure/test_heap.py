import subprocess
import sys

import pytest

from kernelscope.measure.heap import KEEPING_FREED_MEMORY, has_glibc

FAULTS_OF_LATER_CALLS = """
import resource
def call():
    return len([bytearray(8 * 2**20) for _ in range(8)])
call(), call()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
call(), call()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(not has_glibc(), reason="the variables are glibc's")
def test_the_advised_environment_saves_the_page_faults_of_repeated_calls():
    def faults(*variables):
        command = ["env", "-i", *variables, sys.executable, "-S", "-c", FAULTS_OF_LATER_CALLS]
        return int(subprocess.check_output(command))

    assert 10 * faults(*KEEPING_FREED_MEMORY.split()) < faults()
