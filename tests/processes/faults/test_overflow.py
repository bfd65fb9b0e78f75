import math
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from mmcore import LLM
from support.chats import greedy, logprobs_of, user

RED, TEXT = [user(Image.new("RGB", (512, 512), "red"))], [user("the quick brown fox")]


@pytest.mark.parametrize("overflows", [False, True])
def test_a_bfloat16_checkpoint_in_float16_is_finite_or_explains(vision_model, tmp_path, overflows):
    folder = shutil.copytree(Path(vision_model), tmp_path / "model")
    tensors = {k: v.to(torch.bfloat16) for k, v in load_file(folder / "model.safetensors").items()}
    if overflows:  # each weight fits in float16, but the image's rows do not
        tensors["model.connector.modality_projection.proj.weight"] *= 2**16
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    params = greedy(logprobs=0)
    [alone] = LLM(folder, dtype="float16").chat(TEXT, params)

    red, text = LLM(folder, dtype="float16").chat([RED, TEXT], params)

    assert text.outputs[0].token_ids == alone.outputs[0].token_ids
    if overflows:
        assert "--dtype bfloat16" in red.error
        [red] = LLM(folder, dtype="bfloat16").chat(RED, params)
    assert [math.isfinite(value) for value in logprobs_of(red.outputs[0])] == [True] * 8
