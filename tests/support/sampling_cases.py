"""Sampling as version 1.0 defined it, in plain NumPy with a full sort, and inputs to try it on."""

from collections import Counter

import numpy as np
import torch

from mmcore import SamplingParams
from mmcore.step import SamplingInput

CHOICES = {
    "temperature": [0, 0, 0.7, 1.5, 2e-5, 1e300],
    "top_p": [0.3, 0.9, 0.999, 1e-300],
    "top_k": [1, 2, 5, 300, 10**30],
    "min_p": [0.01, 0.2, 1],
    "repetition_penalty": [0.5, 1.7, 1e300],
    "presence_penalty": [-1, 2],
    "frequency_penalty": [-2, 0.5],
    "logit_bias": [{1: 5, 3: -2}, {2: -1e300}],
    "allowed_token_ids": [[1, 4], [0, 2, 3, 5]],
}


def single(value):
    return np.float32(max(-1e30, min(value, 1e30)))


def splitmix64(state):
    """The next number of Vigna's generator."""
    return scramble(state + 0x9E3779B97F4A7C15)


def scramble(z):
    z %= 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def noise_of(one, count):
    if one.seeded:
        random = np.random.default_rng([one.seed % 2**64, one.index])
        return random.standard_exponential(count, np.float32).clip(min=1e-30)
    key = splitmix64(scramble(one.seed) + one.index * 0x9E3779B97F4A7C15)
    numbers = [splitmix64(key + place * 0x9E3779B97F4A7C15) >> 41 for place in range(count)]
    return -np.log((np.array(numbers) + 0.5) / 2**23)


@np.errstate(over="ignore")
def adjusted(logits, one, in_flight=None, grammar=None):
    """In float32, which decides the ties. `grammar` lists the tokens that it allows."""
    x, params, ids = logits.copy(), one.params, np.arange(len(logits))
    for token, bias in (params.logit_bias or {}).items():
        x[token] += single(bias)
    output = Counter([*one.tokens[one.prompt_length :], in_flight])
    for token in {*one.tokens, in_flight} & {*range(len(x))}:
        by, uses = single(params.repetition_penalty), output[token]
        x[token] = x[token] / by if x[token] > 0 else x[token] * by
        x[token] -= single(params.frequency_penalty * uses + params.presence_penalty * (uses > 0))
    x[np.isfinite(logits)] = x[np.isfinite(logits)].clip(-1e30, 1e30)
    x[~np.isin(ids, params.allowed_token_ids or ids) | np.isin(ids, one.banned)] = -np.inf
    return x if grammar is None else np.where(np.isin(ids, grammar), x.clip(min=-1e30), -np.inf)


def kept_weights(x, params):
    exponents = (x.astype(np.float64) - x.max()) / single(params.temperature)
    weights = np.exp(exponents).astype(np.float32).astype(np.float64)
    weights[weights < params.min_p] = 0
    ordered = np.sort(weights)[::-1][: min(params.top_k, len(x)) if params.top_k > 0 else None]
    mass = ordered.cumsum()
    last = np.searchsorted(mass, params.top_p * mass[-1]) if params.top_p < 1 else -1
    return np.where(weights >= ordered[last], weights, 0)


def expected_token(logits, one, in_flight=None, grammar=None):
    x = adjusted(logits.numpy(), one, in_flight, grammar)
    if one.params.greedy or x.max() == -np.inf:
        return int(x.argmax())
    groups = np.pad(kept_weights(x, one.params), (0, -len(x) % 256)).reshape(-1, 256)
    noise = noise_of(one, len(groups) + 256)
    group = (groups.sum(axis=1) / noise[:-256]).argmax()
    return int(256 * group + (groups[group] / noise[-256:]).argmax())


def random_batch(pick, rows, vocabulary, *, seeded=(True, False)):
    """Logits, some of them with many ties; their inputs; and each row's token in flight."""
    generator = torch.Generator().manual_seed(pick.getrandbits(32))
    logits, inputs, in_flight = 2 * torch.randn(rows, vocabulary, generator=generator), [], []
    logits[::3] = logits[::3].round()
    for likely in logits.topk(4).indices.tolist():
        params = SamplingParams(
            **{name: pick.choice(own) for name, own in CHOICES.items() if pick.random() < 0.35}
        )
        tokens = [vocabulary + 3, *pick.choices(likely, k=4)]
        seed = pick.getrandbits(pick.choice([3, 40, 70])) * pick.choice([1, -1])
        one = SamplingInput(pick.getrandbits(40), params, seed, pick.randrange(9), tokens, 1)
        one.prompt_length, one.seeded = pick.randint(1, 5), pick.choice(seeded)
        one.banned = pick.choice([(), (), [4], [0, 2]])
        inputs.append(one)
        in_flight.append(pick.choice([None, likely[0]]))
    return logits, inputs, in_flight


def as_tensors(tokens, device="cpu"):
    return [None if token is None else torch.tensor(token, device=device) for token in tokens]
