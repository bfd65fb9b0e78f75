"""Python imports this in every process of a rehearsal, the engine's own children included."""

from rehearsal import replacements

replacements.install()
