"""Lets Triton 3.6's interpreter loop up to a tensor's value, which NumPy 2.4 refuses it.

python -m support.gpu_interpreter SCRIPT [ARGUMENT...] runs a script that way.
"""

import runpy
import sys

import triton
from triton.runtime import interpreter


def install():
    if not triton.__version__.startswith("3.6."):
        return
    patch = interpreter._patch_lang_tensor

    def with_scalars(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_scalars


if __name__ == "__main__":
    install()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
