"""/metrics counts what the responses say happened."""

import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.chats import picture, user
from support.faults import children
from support.serving import serving, wait_until

SUCCESS = "vllm:request_success_total"
DRAFTS, DRAFT_COUNTERS = "vllm:spec_decode_num", ("drafts", "draft_tokens", "accepted_tokens")
BY_POSITION = f"{DRAFTS}_accepted_tokens_per_pos_total"


class Scrape:
    def __init__(self, server):
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        self.samples = [sample for family in families for sample in family.samples]

    def series(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        return sum(sample.value for sample in self.series(name, **labels))


def growth(server, before):
    after = Scrape(server)
    return lambda name, **labels: after(name, **labels) - before(name, **labels)


def test_tokens_and_times_are_current_once_a_request_has_ended(server):
    chat, before = [user("the quick brown fox, measured " * 12)], Scrape(server)

    usages = [server.chat(chat, max_tokens=tokens).json()["usage"] for tokens in (5, 3)]

    grew = growth(server, before)
    prompts = sum(usage["prompt_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert grew("vllm:prompt_tokens_total") == grew("vllm:prefix_cache_queries_total") == prompts
    assert grew("vllm:prefix_cache_hits_total") == cached > 0
    assert grew("vllm:generation_tokens_total") == grew("vllm:request_generation_tokens_sum") == 8
    assert grew(SUCCESS, finished_reason="length") == grew(SUCCESS) == 2
    assert grew("vllm:time_to_first_token_seconds_count") == 2
    accepted = grew("vllm:spec_decode_num_accepted_tokens_total")  # these take no step of their own
    assert grew("vllm:inter_token_latency_seconds_count") == 4 + 2 - accepted
    assert grew("http_requests_total", handler="/v1/chat/completions", status="2xx") == 2
    phases = [grew(f"vllm:request_{p}_time_seconds_sum") for p in ("queue", "prefill", "decode")]
    assert min(phases) > 0 and sum(phases) < grew("vllm:e2e_request_latency_seconds_sum")
    now = Scrape(server)
    assert now("vllm:num_requests_running") == now("vllm:kv_cache_usage_perc") == 0


def test_labels_and_buckets_are_vllms(server):
    scrape = Scrape(server)

    [series] = scrape.series("vllm:num_requests_waiting")
    assert series.labels == {"model_name": "tiny", "engine": "0"}
    bounds = [float(s.labels["le"]) for s in scrape.series("vllm:request_prompt_tokens_bucket")]
    assert bounds == [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, float("inf")]


def test_a_piece_that_is_not_encoded_again_is_a_hit(server):
    image, start = picture(7001, (90, 60)), Scrape(server)
    pieces = 3 * 2 + 1  # its tiles, and the whole picture

    server.chat([user(image)])
    first, between = growth(server, start), Scrape(server)
    server.chat([user("Another prefix.", image)])
    second = growth(server, between)

    for grew, hits in [(first, 0), (second, pieces)]:
        assert grew("mmcore:piece_cache_queries_total") == pieces
        assert grew("mmcore:piece_cache_hits_total") == hits
    assert first("mmcore:encoder_seconds_total") > second("mmcore:encoder_seconds_total") == 0


def test_each_answer_ends_for_its_own_reason(server):
    [letter] = server.post("/tokenize", prompt="A", add_special_tokens=False).json()["tokens"]
    before = Scrape(server)

    server.chat([user("a")], n=2, stop="AA", logit_bias={letter: 100}, max_tokens=500)
    stopped, between = growth(server, before), Scrape(server)
    body = {"messages": [user("a")], "stream": True, "ignore_eos": True, "n": 128}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        busy = Scrape(server)
    wait_until(lambda: growth(server, between)(SUCCESS) == 128)

    assert stopped(SUCCESS, finished_reason="stop") == stopped("vllm:request_params_n_sum") == 2
    assert stopped("vllm:generation_tokens_total") == 4
    assert growth(server, between)(SUCCESS, finished_reason="abort") > 0
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    assert all(busy(f"vllm:{gauge}") > 0 for gauge in gauges)


def test_clients_cannot_add_series(server):
    server.http.request("PURGE", "/made/up")
    server.http.get("/v1/models/made-up")

    text = server.http.get("/metrics").text
    assert "made" not in text and "PURGE" not in text
    assert Scrape(server)("http_requests_total", handler="none", method="other") > 0


@pytest.mark.slow
def test_each_replica_keeps_its_counts_across_a_restart(vision_model):
    counters = ["vllm:generation_tokens_total", "mmcore:piece_cache_queries_total"]
    with serving(vision_model, "--data-parallel-size", "2", "--enforce-eager") as server:
        server.post("/v1/completions", prompt=["a", "b"], max_tokens=50, ignore_eos=True)
        server.chat([user(picture(1))])
        before = Scrape(server)
        assert [before(name) for name in counters] == [108, 7]
        assert all(before(counters[0], engine=engine) >= 50 for engine in "01")

        for engine in children(server, "engine_main"):
            engine.send_signal(signal.SIGKILL)
        wait_until(lambda: Scrape(server)("mmcore:engine_restarts_total") == 2)
        server.chat([user(picture(2))])

        grew = growth(server, before)
        assert [grew(name) for name in counters] == [8, 7]
        assert grew("mmcore:encoder_seconds_total") > 0


def test_drafts_are_counted_under_vllms_names(server):
    [letter] = server.post("/tokenize", prompt="A", add_special_tokens=False).json()["tokens"]
    before = Scrape(server)

    server.post("/v1/completions", prompt=[letter] * 20, logit_bias={letter: 100}, max_tokens=60)

    grew = growth(server, before)
    drafts, drafted, accepted = (grew(f"{DRAFTS}_{name}_total") for name in DRAFT_COUNTERS)
    by_position = [grew(BY_POSITION, position=str(position)) for position in range(15)]
    # Every look-up is right, and each step gives one token beside its drafts.
    assert 0 < drafts < drafted == accepted <= 60 - 1 - drafts
    assert by_position[0] == drafts and sum(by_position) == accepted
    assert by_position == sorted(by_position, reverse=True)
    [series] = Scrape(server).series(BY_POSITION, position="0")
    assert series.labels == {"model_name": "tiny", "engine": "0", "position": "0"}
    assert server.http.get("/version").json()["draft_sources"] == ["grammar", "ngram"]


@pytest.mark.slow
def test_counts_of_drafts_add_up_over_replicas_and_restarts(vision_model):
    flags = "-dp", "2", "--enforce-eager", "-sc", '{"method": "ngram", "adaptive": false}'
    body = {"prompt": [[70] * 20, [70] * 21], "logit_bias": {70: 100}, "max_tokens": 21}
    with serving(vision_model, *flags) as server:
        server.post("/v1/completions", **body)
        for engine in children(server, "engine_main"):
            engine.send_signal(signal.SIGKILL)
        wait_until(lambda: Scrape(server)("mmcore:engine_restarts_total") == 2)
        wait_until(lambda: Scrape(server)("mmcore:engine_up") == 2)
        server.post("/v1/completions", **body)

        # Each of four answers is a first token, and five steps of three drafts and one more.
        scrape = Scrape(server)
        assert [scrape(f"{DRAFTS}_{name}_total") for name in DRAFT_COUNTERS] == [20, 60, 60]
        assert [series.value for series in scrape.series(BY_POSITION)] == [10] * 6
