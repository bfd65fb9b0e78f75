"""The cards that the stand-in can be."""

from dataclasses import asdict, dataclass, replace


@dataclass(frozen=True)
class Card:
    name: str
    sm: int
    memory_mib: int
    multiprocessors: int
    threads: int  # of a multiprocessor
    shared_kib: int  # the most for a block
    gigabytes_per_second: int
    teraflops: int  # dense, in 16 bits
    count: int = 1

    def environment(self) -> dict[str, str]:
        return {f"STAND_IN_{name.upper()}": str(value) for name, value in asdict(self).items()}


_H100 = Card("NVIDIA H100 80GB HBM3", 90, 81079, 132, 2048, 227, 3350, 989)

CARDS = {
    "h100": _H100,
    "4xh100": replace(_H100, count=4),
    "24gb": Card("NVIDIA GeForce RTX 4090", 89, 24080, 128, 1536, 99, 1008, 165),
    "t4": Card("Tesla T4", 75, 14913, 40, 1024, 64, 320, 65),
    "11gb": Card("NVIDIA GeForce RTX 2080 Ti", 75, 10820, 68, 1024, 64, 616, 54),
}
