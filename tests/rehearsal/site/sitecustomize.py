"""Python imports this in every process of a rehearsal, the engine's own children included."""

import os

from rehearsal import replacements, watch

replacements.install()
if watch.LOG_VARIABLE in os.environ:
    watch.install()
