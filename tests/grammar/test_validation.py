import json
import subprocess
import sys

import psutil
import pytest

from mmcore.child_process import start_child
from mmcore.grammar import validation
from mmcore.grammar.special import SpecialTokens

SPECIAL = SpecialTokens({256: b"<end>"}, frozenset({256}), None)
PARENT = """
from mmcore.grammar.special import SpecialTokens
from mmcore.grammar.validation import GrammarValidator
validator = GrammarValidator(257, SpecialTokens({256: b"<end>"}, frozenset({256}), None))
validator.validate('[{"regex": "a"}]')
print(flush=True)
input()
"""


def test_a_frozen_compiler_that_cannot_take_a_long_grammar_is_replaced(monkeypatch):
    before = {*psutil.Process().children()}
    validator = validation.GrammarValidator(257, SPECIAL)
    assert not validator.validate('[{"regex": "a"}]').error
    [child] = {*psutil.Process().children()} - before
    child.suspend()

    def start_with_the_usual_timeout(module):
        monkeypatch.undo()
        return start_child(module)

    monkeypatch.setattr(validation, "_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(validation, "start_child", start_with_the_usual_timeout)

    result = validator.validate('[{"regex": "b"}]' + " " * 2**22)  # more than a socket holds

    assert not result.error
    assert json.loads(result.grammar) == {"grammars": [{"lark_grammar": "start: /b/"}]}
    assert not child.is_running()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a death signal")
def test_even_a_frozen_compiler_dies_with_its_parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT], **pipes) as parent:
        parent.stdout.readline()
        [child] = psutil.Process(parent.pid).children()
        child.suspend()

        parent.kill()

        assert parent.stdout.read() == b""  # returns once the child has let go of the pipe too
