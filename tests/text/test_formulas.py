"""The life of the process that judges formulas."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_alive.base.child import Child
from megatron_alive.base.errors import RunError
from megatron_alive.text import formulas

PARENT = """
import os, signal
from megatron_alive.text.formulas import JUDGE, same_formula
assert same_formula("2+3", "5")
JUDGE.process.send_signal(signal.SIGSTOP)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_judge_that_reads_nothing_dies_with_its_parent():
    # The judge inherits stderr, so the pipe closes only when the judge is gone.
    ended = subprocess.run([sys.executable, "-c", PARENT], stderr=subprocess.PIPE, timeout=120, check=False)
    assert ended.returncode == -9, ended.stderr


def test_a_judge_outlives_the_thread_that_asked_and_is_replaced_if_it_dies():
    judge, child = formulas.same_formula, formulas.JUDGE
    child.stop()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(judge, "2+3", "5").result()
    first = child.process
    assert judge("2+4", "6") and child.process is first
    first.kill()
    first.wait()
    assert judge("2+5", "7")


def test_the_wait_for_the_judge_to_start_has_a_bound(monkeypatch):
    monkeypatch.setattr(formulas, "START_SECONDS", 0)
    formulas.JUDGE.stop()
    with pytest.raises(RunError, match="took over 0 seconds"):
        formulas.same_formula("2+3", "5")


@pytest.mark.parametrize(("answer", "reference"), [("m^2+2mn+n^2", "(m+n)^2"), ("an+bn", "(a+b)n"), ("V=RI", "V=IR")])
def test_letters_that_are_factors_are_no_words(answer, reference):
    assert formulas.same_formula(answer, reference)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_gets_a_child_of_its_own():
    child = Child("os")
    ours = child.call("getpid")
    if not (fork := os.fork()):
        os._exit(child.call("getppid", seconds=60) != os.getpid())
    assert os.waitpid(fork, 0)[1] == 0
    assert child.call("getpid") == ours
    child.stop()
