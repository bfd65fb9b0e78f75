"""Whatever a plugin does on one request, every other request gets its usual tokens."""

from itertools import product

import pytest

from mmcore import LLM
from support.chats import greedy, picture, user
from support.faults import BYSTANDERS, UNMARKED, health, marked, restarts, streams_undisturbed
from support.faulty_plugin import SITES
from support.serving import wait_until

IN_IMAGE_WORKER = ["plan", "cut"]
HARMLESS = ["raise", "shape", "nan", "memory", "sys_exit"]
SURVIVED = [*product(SITES, HARMLESS)]
SURVIVED += product(["encoder", "forward", "decode"], ["nan_everywhere"])
QUICK = [("plan", "exit"), ("cut", "exit"), ("forward", "exit")]
FATAL = [
    pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
    for case in product(SITES, ["exit", "hang"])
]
CAUSES = {"raise": "an injected fault", "memory": "allocate", "exit": "exited with status 3"}


@pytest.mark.parametrize(("site", "kind"), [*SURVIVED, *FATAL])
def test_a_fault_fails_only_its_own_request(faulty, undisturbed, site, kind):
    messages, fields = marked(site, kind)
    before = restarts(faulty)

    with streams_undisturbed(faulty, undisturbed):
        response = faulty.chat(messages, **fields)

    assert response.status_code == 500
    assert CAUSES.get(kind, "") in response.json()["error"]["message"]
    stops_the_engine = kind in ("exit", "hang") and site not in IN_IMAGE_WORKER
    # Once among the others, and once alone.
    assert restarts(faulty) - before == (2 if stops_the_engine else 0)
    wait_until(lambda: health(faulty) == 200)


def test_new_images_are_answered_after_a_fault_in_each_place(faulty, llm):
    for seed, site in enumerate(SITES, 100):
        messages, fields = marked(site, "sys_exit")
        chat = [user(picture(seed))]

        assert faulty.chat(messages, **fields).status_code == 500
        [choice] = faulty.chat(chat, logit_bias=UNMARKED).json()["choices"]
        [expected] = llm.chat(chat, greedy(logit_bias=UNMARKED))[0].outputs
        assert choice["token_ids"] == expected.token_ids


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("overlap", [False, True])
def test_many_faults_in_one_batch_with_graphs(
    faulty_model, plugin_folder, undisturbed, monkeypatch, backend, overlap
):
    monkeypatch.syspath_prepend(plugin_folder)
    if backend == "reference":
        monkeypatch.setenv("MMCORE_CPU_ISA", "reference")
    # A small cache, so that blocks which held NaN are used again.
    llm = LLM(faulty_model, dtype="float32", num_gpu_blocks_override=24)
    llm.llm_engine._steps.core._overlap = overlap
    bad = [marked(*case) for case in SURVIVED if case[0] in ("encoder", "merge", "forward")]
    jobs = [BYSTANDERS[0], *bad[::2], BYSTANDERS[1], *bad[1::2], BYSTANDERS[2]]
    params = [greedy(**{**fields, "max_tokens": 40}) for _, fields in jobs]

    results = llm.chat([chat for chat, _ in jobs], params)

    assert [bool(result.error) for result in results] == [job in bad for job in jobs]
    assert [result.outputs[0].token_ids for result in results if not result.error] == [
        output.token_ids[:40] for output in undisturbed
    ]
