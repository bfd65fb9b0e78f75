import random

import pytest
import torch

from mmcore import SamplingParams
from mmcore.step import SamplingInput
from mmcore.worker.sampler import Sampler
from mmcore_kernels import select_kernels

KERNELS = select_kernels(torch.device("cpu"))
CHOICES = {
    "temperature": [0, 0, 0.7, 1.5, 2e-5, 1e300],
    "top_p": [0.3, 0.9, 1e-300],
    "top_k": [1, 5, 10**30],
    "min_p": [0.2, 1],
    "repetition_penalty": [0.5, 1.7, 1e300],
    "presence_penalty": [-1, 2],
    "frequency_penalty": [-2, 0.5],
    "logit_bias": [{1: 5, 3: -2}, {2: -1e300}],
    "allowed_token_ids": [[1, 4], [0, 2, 3, 5]],
}


@pytest.mark.parametrize("vocabulary", [7, 256, 700])
@pytest.mark.parametrize("rows", [1, 3, 200])
def test_a_batch_gets_the_tokens_that_its_rows_get_alone(vocabulary, rows):
    """A GPU takes many rows at once. A row alone is held to transformers in test_sampler.py."""
    pick, generator = random.Random(rows), torch.Generator().manual_seed(rows)
    for _ in range(600 // rows):
        logits, draws, pending = 2 * torch.randn(rows, vocabulary, generator=generator), [], []
        for likely in logits.topk(4).indices.tolist():
            params = {k: pick.choice(v) for k, v in CHOICES.items() if pick.random() < 0.35}
            tokens = [vocabulary + 3, *pick.choices(likely, k=4)]
            place = pick.getrandbits(70), pick.randrange(9), tokens, pick.randint(1, 5)
            draws.append(
                SamplingInput(0, SamplingParams(**params), *place, pick.choice([(), [4], [0, 2]]))
            )
            pending.append(pick.choice([None, torch.tensor(likely[0])]))
        given = logits.clone()

        tokens, top = Sampler(KERNELS, rows_at_once=64).choose(given, draws, pending)

        assert tokens.tolist() == Sampler(KERNELS).choose(logits, draws, pending)[0].tolist()
        assert torch.equal(top, logits.amax(dim=1)) and torch.equal(given, logits)
