"""Chat templates are rendered by transformers' own code, with or without the rest of it."""

import subprocess
import sys

SCRIPT = """
import sys
from mmcore.tokenizing import sandbox
{before}
def render(template):
    chat = [{{"role": "user", "content": "<é>"}}]
    return sandbox.template_renderer()([chat], chat_template=template)[0][0]
print(render("{{{{ messages[0].content | tojson }}}}"), "transformers" in sys.modules)
try:
    render("{{{{ messages.append(1) }}}}")
except Exception as error:
    print(type(error).__name__)
from transformers import __version__
"""


def printed(before=""):
    script = SCRIPT.format(before=before)
    return subprocess.check_output([sys.executable, "-Xutf8", "-c", script], text=True).split()


def test_a_template_is_sandboxed_without_the_package_being_imported():
    assert printed() == ['"<é>"', "False", "SecurityError"]


def test_the_whole_package_serves_if_the_module_cannot_stand_alone():
    breaking = "sys.modules[f'{sandbox._ALIAS}.utils.logging'] = None"

    assert printed(breaking) == ['"<é>"', "True", "SecurityError"]
