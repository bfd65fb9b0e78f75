"""Finds which inputs of each matrix are large, by running a rough copy of the model on text."""

from __future__ import annotations

import gc
from collections.abc import Callable

from torch import Tensor

from mmcore.family import Family
from mmcore.layers import Model
from mmcore.log import logger
from mmcore.step import Chunk, Phase, StepPlan
from mmcore.worker.cache.layout import CacheLayout
from mmcore.worker.device import Device
from mmcore.worker.sampler import Sampler
from mmcore.worker.scratch import scratch_runner
from mmcore.worker.weight_cache.folders import Entry
from mmcore.worker.weight_cache.trials import Trials
from mmcore_kernels.calibration import Calibration

_MOST_TOKENS = 512
# The large inputs are much the same for any text, so a short and varied one is enough.
_TEXT = """\
User: What can you tell me about the place where this was taken?
Assistant: It appears to be a busy market street in the late afternoon. Several people are walking \
between stalls of fruit, and a woman in a green coat is paying for flowers. Behind them stands \
an old stone church, whose tower is partly hidden by trees. I cannot be sure of the town.

User: Why does bread rise? Answer briefly.
Assistant: Yeast feeds on sugars and gives off carbon dioxide, which the dough's gluten traps.

## Quarterly results

| Region | 2023 | 2024 | Change |
|---|---|---|---|
| North | $1,480 | $1,702 | +15.0% |
| South | $965 | $891 | -7.7% |

1. **Revenue** grew, although costs rose faster than we had expected.
2. If 3x + 7 = 22, then x = 5, so the area is 25 cm².

```python
def mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else 0.0
```

{"label": "bicycle", "box": [132, 48, 610, 397], "damaged": false}

Le train de nuit est arrivé avec une heure de retard. Morgen soll es im Süden regnen. \
¿Dónde está la biblioteca? 这张图片里有一只猫和两本书。今日は天気がいいです。 Сколько это стоит?

"We should have turned back," she said quietly, but nobody answered, and the road went on climbing.
"""


def calibrate(
    family: Family, device: Device, entry: Entry | None, build: Callable[[], Model]
) -> Calibration:
    """An earlier start's result, if every rank has one. `build` makes a model with no adapters."""
    trials = Trials(entry)
    importance = trials.recall_tensors("calibration")
    if not all(device.all_gather(importance is not None)):
        logger.info("Finding the weights that matter most, on a rough copy of the model.")
        importance = _measure(family, device, build)
        gc.collect()  # there may be no room for both copies
        device.kernels.release_scratch()
        trials.keep_tensors(importance, "calibration")
    return Calibration(importance)


def _measure(family: Family, device: Device, build: Callable[[], Model]) -> dict[str, Tensor]:
    kernels = device.kernels
    kernels._calibration = calibration = Calibration()
    try:
        run_on_text(family, device, build(), _MOST_TOKENS)
    finally:
        kernels._calibration = None
    return calibration.measured()


def run_on_text(family: Family, device: Device, model: Model, tokens: int) -> None:
    prompt = family.tokenizer.encode_prompt(_TEXT, add_special_tokens=True)
    ids = [token for token in prompt.token_ids if 0 <= token < model.decoder.output_vocab_size]
    if ids := ids[: min(tokens, family.claim.decoder.max_length)]:
        run_on_tokens(family, device, model, ids)


def run_on_tokens(family: Family, device: Device, model: Model, ids: list[int]) -> None:
    """Scoring sends every token through every layer, and through the head."""
    kernels = device.kernels
    layout = CacheLayout(kernels, model.decoder.layer_states, device.dtype)
    entries = -(-len(ids) // kernels.page_size)
    runner, buffers = scratch_runner(
        family,
        model,
        layout,
        Sampler(kernels, family),
        entries=entries,
        context=len(ids),
        step_tokens=len(ids),
        sequences=1,
    )
    chunk = Chunk(0, Phase.PREFILL, 0, ids, buffers.dummy_views(range(entries))[0])
    chunk.targets = ids[1:]
    runner.launch(StepPlan([chunk]))
