"""Writes a new plugin from the files under template/."""

from __future__ import annotations

import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Template

from mmcore.errors import StartupError

_TEMPLATE = Path(__file__).parent / "template"
_LONGEST_NAME = 32  # keeps the generated lines within their limit
_TAKEN = ("kernels", "text")  # mmcore's own packages


@dataclass(frozen=True)
class Names:
    family: str  # grey_heron
    package: str  # mmcore_grey_heron
    distribution: str  # mmcore-grey-heron

    @classmethod
    def of(cls, name: str) -> Names:
        if not re.fullmatch(r"[A-Za-z0-9]+([-_.][A-Za-z0-9]+)*", name):
            raise StartupError(
                f"{name!r:.60} cannot name a package. Use ASCII letters and digits, with single "
                f"dashes or underscores between them, as in grey-heron."
            )
        family = re.sub(r"[-.]", "_", name.lower()).removeprefix("mmcore_")
        if len(family) > _LONGEST_NAME:
            raise StartupError(f"The name is over {_LONGEST_NAME} characters. Shorten it.")
        if family in _TAKEN:
            raise StartupError(f"mmcore_{family} is a part of mmcore. Choose another name.")
        return cls(family, f"mmcore_{family}", f"mmcore-{family.replace('_', '-')}")


def write_plugin(names: Names, folder: Path) -> None:
    """Never writes over anything, and leaves nothing behind if it fails."""
    try:
        folder.mkdir()
    except FileExistsError:
        raise StartupError(f"{folder} already exists. Move it, or choose another name.") from None
    except OSError as error:
        raise StartupError(f"{folder} cannot be made: {error}. Run this elsewhere.") from None
    renamed = {"package": names.package, "gitignore": ".gitignore"}
    try:
        for source in _TEMPLATE.rglob("*.tmpl"):
            parts = source.relative_to(_TEMPLATE).with_suffix("").parts
            file = folder.joinpath(*(renamed.get(part, part) for part in parts))
            file.parent.mkdir(exist_ok=True)
            file.write_text(Template(source.read_text("utf-8")).substitute(asdict(names)), "utf-8")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise StartupError(f"{folder} cannot be written: {error}. Run this elsewhere.") from None
