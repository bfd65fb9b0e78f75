"""Every family's answers: exact in float32, and in 16 bits as near as transformers' own."""

from importlib.util import find_spec

import pytest

from gpu_check import models, rounding
from gpu_check.engines import DRY, DTYPES, HALF, Engine
from gpu_check.engines import no_warnings as no_warnings
from gpu_check.goldens import GOLDENS
from mmcore.testing import read_golden
from support.checkpoints import write_text_model
from support.gpu_goldens import PLUGINS, capture_few_shapes, expected_graphs, few_cases

each_dtype = pytest.mark.parametrize("dtype", [HALF] if DRY else DTYPES)


def stored_golden(family, monkeypatch):
    """Its folder and its cases."""
    if family.endswith("_native") and not find_spec("mistral_common"):
        pytest.skip("Mistral's own format needs mistral-common")
    cases = read_golden(GOLDENS[family])
    if DRY:
        capture_few_shapes(monkeypatch)
    return GOLDENS[family].parent, few_cases(cases) if DRY else cases


@pytest.mark.parametrize("family", GOLDENS)
@each_dtype
def test_a_family_answers_its_goldens(family, dtype, monkeypatch):
    folder, cases = stored_golden(family, monkeypatch)
    engine = Engine(folder, dtype)

    engine.check(cases, rounding.stored(family), times=max(2, (3 if DRY else 12) // len(cases)))

    engine.assert_graphs_were_used(encoder=expected_graphs(family)["encoder"] == "captured")


@each_dtype
def test_a_text_model_answers_as_transformers_does(dtype, tmp_path):
    model = models.Model(write_text_model(tmp_path), models.TEXT_CHATS)
    engine = Engine(model.folder, dtype)

    engine.check(model.cases, model.rounding_in(dtype), times=6)

    engine.assert_graphs_were_used()


@pytest.mark.parametrize("kind", ["llava", "glm_ocr"])
@each_dtype
def test_transformers_own_modules_answer_as_they_do_alone(kind, dtype, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS / "transformers/tests")
    from generic_checkpoints import save_checkpoint
    from generic_recipes import SERVED

    model = models.Model(save_checkpoint(tmp_path, kind, SERVED[kind]), models.CHATS)
    engine = Engine(model.folder, dtype, model_impl="transformers", max_model_len=1024)

    engine.check(model.cases, model.rounding_in(dtype), times=3)

    engine.assert_graphs_were_used(mixed=False)  # its prefill may read on the host
