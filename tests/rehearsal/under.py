"""Runs Python on the stand-in: under.py [--card NAME] [--checkout PATH] SCRIPT [ARGUMENT...]"""

import argparse
import hashlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "rehearsal"

if __name__ == "__main__":
    sys.path[0] = str(HERE.parent)

from rehearsal.cards import CARDS  # noqa: E402
from support.checkouts import import_path  # noqa: E402


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def built_library() -> Path:
    packages = Path(sysconfig.get_path("purelib"))
    # Triton's copy of the headers has the compiler's part, which the runtime's wheel lacks.
    headers = [packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"]
    if not all(folder.is_dir() for folder in headers):
        sys.exit(f"{sys.executable} lacks Triton or a CUDA 13 build of torch: make gpu-rehearsal.")
    sources = sorted((HERE / "cuda").iterdir())
    folder = BUILD / f"cuda-{_digest(headers, [file.read_bytes() for file in sources])}"
    library = folder / "libcuda.so.1"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / str(os.getpid())
        flags = "-std=c++17 -O1 -Wall -shared -fPIC -fvisibility=hidden -Wl,-soname,libcuda.so.1"
        # As one unit, so that the headers are parsed once.
        unit = "".join(f'#include "{file}"\n' for file in sources if file.suffix == ".cpp")
        command = ["c++", *flags.split(), *(f"-isystem{path}" for path in headers), "-o", partial]
        subprocess.run([*command, "-x", "c++", "-", "-ldl"], input=unit.encode(), check=True)
        partial.replace(library)
    return library


def environment(card: str, checkout: Path = ROOT) -> dict[str, str]:
    """For a process that runs the checkout's mmcore on that card, as its children then do."""
    library = built_library()
    path = [HERE / "site", *import_path(checkout.resolve(), BUILD), HERE.parent]
    return {
        **os.environ,
        **CARDS[card].environment(),
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONDONTWRITEBYTECODE": "",  # every scenario imports torch anew
        "HF_HUB_OFFLINE": "1",
        "TRANSFORMERS_DISABLE_TORCH_CHECK": "1",  # it counts placeholders on the device
        "MMCORE_CACHE_DIR": "off",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("--checkout", type=Path, default=ROOT, help="whose mmcore to import")
    parser.add_argument("-m", dest="is_module", action="store_true", help="as in python -m")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    command = [sys.executable, *["-m"] * args.is_module, *args.command]
    os.execve(sys.executable, command, environment(args.card, args.checkout))


if __name__ == "__main__":
    main()
