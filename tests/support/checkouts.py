"""Makes a checkout importable without installing it. Imports only the standard library."""

import hashlib
import os
import re
from pathlib import Path

_ENTRY_POINTS = re.compile(r"\[project\.entry-points\.mmcore\]\n((?:.+\n)+)")


def import_path(checkout: Path, scratch: Path) -> list[Path]:
    """Its packages, and a folder in `scratch` with the entry points that an install would write."""
    plugins = sorted(file.parent for file in checkout.glob("plugins/*/pyproject.toml"))
    projects = "\n".join((path / "pyproject.toml").read_text() for path in (checkout, *plugins))
    entries = "".join(_ENTRY_POINTS.findall(projects)).replace('"', "")
    folder = scratch / f"plugins-{hashlib.sha256(entries.encode()).hexdigest()[:16]}"
    metadata = folder / "mmcore_checkout-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    _write(metadata / "METADATA", "Metadata-Version: 2.1\nName: mmcore-checkout\nVersion: 0\n")
    _write(metadata / "entry_points.txt", f"[mmcore]\n{entries}")
    return [folder, checkout / "core", checkout / "kernels", *plugins]


def _write(file: Path, text: str) -> None:
    """All at once, since another process may be reading it."""
    partial = file.with_suffix(f".{os.getpid()}")
    partial.write_text(text)
    partial.replace(file)
