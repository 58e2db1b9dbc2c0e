"""The records in tests/fixtures/format-1/. Those files are what release 0.1.0 wrote: never write them again."""

from gputrace.schema.record import Link, Mark, Record

RESOURCE = {"service.name": "search", "host.name": "gpu-1.example", "process.pid": 4242, "zones": ("a", "b")}
START_NS = 1_790_000_000_123_456_789

_TASK, _BATCH = ("a1" * 16, "a2" * 8), ("b1" * 16, "b2" * 8)
_COMMON = {"resource": RESOURCE, "start_ns": START_NS, "end_ns": START_NS + 10_000}

RECORDS = [
    Record(
        trace_id=_TASK[0],
        span_id=_TASK[1],
        parent_span_id="c2" * 8,
        trace_state="ot=th:c",
        model='embed "größe" 模型',
        action="infer",
        model_version="3",
        action_id="request-17",
        function="serve.Model.infer",
        executor="worker-0",
        pool="workers",
        thread_id=140_000_000_000_001,
        holds_executor=True,
        result="failed",
        weight=4.0,
        kept="error",
        queue_ns=4_000,
        prepare_ns=1_000,
        exec_ns=2_000,
        async_ns=3_000,
        queue_inferred=True,
        gpu_wait_ns=500,
        gpu_ns=4_400,
        gpu_share_ns=2_200,
        device="cuda:0",
        device_uuid="GPU-00000000-1111-2222-3333-444444444444",
        stream="7",
        size=32,
        batch_size=2,
        blocker_model="rerank",
        blocker_action="score",
        blocker_ns=3_900,
        error_type="ValueError",
        error_message="a bad\nrow",
        error_stack="Traceback (most recent call last):\nValueError: a bad\nrow\n",
        attributes={"tenant": "acme", "rows": -3, "heat": 0.5, "hit": False, "shape": (1, 2), "thread.id": "mine"},
        marks=(Mark("first_token", START_NS + 6_000),),
        links=(Link(*_BATCH, "batch"), Link(_TASK[0], "d2" * 8, "after")),
        **_COMMON,
    ),
    Record(*_BATCH, kind="batch", model="embed", exec_ns=10_000, links=(Link(*_TASK, "member"),), **_COMMON),
    Record(_TASK[0], "c2" * 8, kind="group", model="embed", action="request", **_COMMON),
    Record("e1" * 16, "e2" * 8, kind="loss", action="buffer_full", dropped=5, **_COMMON),
]

# The fields that format 1 has gained since. These are in tests/fixtures/format-1-additions/.
ADDITIONS = [
    Record("f1" * 16, "f2" * 8, model="copy", exec_ns=10_000, gpu_ns=9_000, gpu_overlapped=True, **_COMMON),
    Record("f3" * 16, "f4" * 8, parent_span_id="f5" * 8, random_trace_id=True, exec_ns=10_000, **_COMMON),
    Record("f6" * 16, "f7" * 8, kind="hidden", size=-3, **_COMMON),
    Record(
        "f8" * 16,
        "f9" * 8,
        kind="request",
        action="GET /embed",
        queue_ns=1_000,
        joined=True,
        causes='[["lock","Rerank/forward","app.py:41 in rerank",false,10000]]',
        cause_kind="lock",
        cause_name="Rerank/forward",
        cause_where="app.py:41 in rerank",
        cause_ns=10_000,
        **_COMMON,
    ),
    Record(
        "fa" * 16,
        "fb" * 8,
        exec_ns=10_000,
        iterations=3,
        output_tokens=3,
        first_token_ns=1_000,
        token_gap_max_ns=8_000,
        token_gaps='[[["prefill","llm, 900 tokens",null,false]],[[[[0,7000]],[[1,8000]]],[[],[[1,1000]]]]]',
        iteration_periods="[[0,0,true],[1000,9000,false]]",
        **_COMMON,
    ),
    Record("fc" * 16, "fd" * 8, kind="iteration", exec_ns=10_000, prefill_tasks=1, prefill_ns=7_000, **_COMMON),
]
