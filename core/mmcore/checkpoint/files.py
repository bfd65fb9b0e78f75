"""A checkpoint's files. Weights are downloaded only once a family has claimed it."""

from __future__ import annotations

import json
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmcore.checkpoint import hub
from mmcore.checkpoint.names import check_name
from mmcore.checkpoint.overrides import overridden
from mmcore.errors import StartupError

_SAFETENSORS, _PICKLED = "model.safetensors", "pytorch_model.bin"


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    load_format: str = "auto"
    on_hub: bool = False
    download_dir: str | None = None
    token: str | None = field(default=None, repr=False)  # for the Hub
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)  # of config.json

    @classmethod
    def locate(
        cls,
        name: str,
        revision: str | None = None,
        download_dir: str | None = None,
        load_format: str = "auto",
        token: str | None = None,
    ) -> Checkpoint:
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(name, path.resolve(), load_format)
        check_name(name)
        folder = hub.download(name, hub.SMALL_FILES, revision, download_dir, token)
        return cls(name, folder, load_format, on_hub=True, download_dir=download_dir, token=token)

    def on_this_machine(self) -> Checkpoint:
        """For a rank on another machine than the one that located it."""
        if self.folder.is_dir():
            return self
        if not self.on_hub:
            raise StartupError(
                f"{self.folder} is missing on {socket.gethostname()}. Put it at the same path on "
                f"every machine, or name a repository."
            )
        here = self.locate(self.name, self.folder.name, self.download_dir, token=self.token)
        return replace(self, folder=here.folder)

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def read_json(self, file: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        if not self.has(file):
            return {}
        try:
            content = json.loads((self.folder / file).read_bytes())
        except (ValueError, OSError) as error:
            raise StartupError(
                f"{file} in {self.name} is not valid JSON: {error}. Repair it or fetch it again."
            ) from error
        if not isinstance(content, dict):
            raise StartupError(f"{file} in {self.name} must hold a JSON object.")
        return overridden(content, self.overrides) if file == "config.json" else content

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @cached_property
    def image_config(self) -> dict[str, Any]:
        """The image processor's settings, from whichever file transformers saved them in."""
        nested = self.read_json("processor_config.json").get("image_processor")
        config = nested or self.read_json("preprocessor_config.json")
        if not config:  # the family's defaults would stand in for the real settings
            self._check_cached("preprocessor_config.json", "processor_config.json")
        return config

    @property
    def video_config(self) -> dict[str, Any]:
        """The video processor's settings. Older checkpoints keep them with the image's."""
        nested = self.read_json("processor_config.json").get("video_processor")
        own = nested or self.read_json("video_preprocessor_config.json")
        return own or self.read_json("preprocessor_config.json")

    def normalisation(
        self, mean: float | Sequence[float], std: float | Sequence[float]
    ) -> tuple[list[float], list[float]]:
        """The image processor's mean and deviation for `normalise`, given the family's defaults.

        Any rescaling other than by 1/255 is folded in.
        """
        stated = {key: value for key, value in self.image_config.items() if value is not None}
        factor = stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1

        def per_channel(values: float | Sequence[float]) -> list[float]:
            return [float(value) / (255 * factor) for value in np.broadcast_to(values, 3)]

        if not stated.get("do_normalize", True):
            return per_channel(0), per_channel(1)
        mean, std = stated.get("image_mean", mean), stated.get("image_std", std)
        return per_channel(mean), per_channel(std)

    @property
    def architectures(self) -> list[str]:
        return list(self.config.get("architectures") or ())

    def weight_files(self, own_name: str | None = None) -> list[Path]:
        """The files of the first format present, downloaded if need be."""
        formats = {"safetensors": [_SAFETENSORS], "pt": [_PICKLED]}
        names = [own_name] if own_name else formats.get(self.load_format, [_SAFETENSORS, _PICKLED])
        for name in names:
            index = self.read_json(f"{name}.index.json").get("weight_map")
            stem, _, suffix = name.rpartition(".")
            unindexed = [path.name for path in self.folder.glob(f"{stem}-*-of-*.{suffix}")]
            files = sorted(set(index.values() if index else unindexed)) or [name]
            if self.on_hub and not all(map(self.has, files)):
                hub.download(self.name, files, self.folder.name, self.download_dir, self.token)
            missing = [file for file in files if not self.has(file)]
            if not missing:
                return [self.folder / file for file in files]
            if index and self.has(name):  # an index left over from before the shards were merged
                return [self.folder / name]
            if index:
                self._check_cached(*missing)
                raise StartupError(
                    f"{self.name} lacks {missing[0]}, which {name}.index.json lists. "
                    f"Fetch the checkpoint again."
                )
        self._check_cached(*(name + end for name in names for end in ("", ".index.json")))
        raise StartupError(
            f"{self.name} has no weights: looked for {' and '.join(names)}, whole or sharded. "
            f"Fetch them, or use --load-format dummy for random weights."
        )

    def _check_cached(self, *files: str) -> None:
        """Raises if the repository has one of `files` and the cache does not."""
        if self.on_hub:
            listed = hub.listed_files(self.name, self.folder.name, self.download_dir)
            for file in files:
                if file in listed and not self.has(file):
                    raise hub.not_cached(self.name, file)
