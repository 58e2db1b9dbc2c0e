"""ONNX Runtime, with a model of one operator."""

import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import onnxruntime
from onnx import TensorProto, helper

import gputrace
from gputrace.testing import capture

from support.hooked_cases import tasks_of

onnxruntime.disable_telemetry_events()
X = numpy.ones((3, 2), "float32")


def load(path=None, graph="main_graph"):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 2]) for name in "xy")
    body = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], graph, [x], [y])
    model = helper.make_model(body, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # `run_async` needs a pool
    return onnxruntime.InferenceSession(path or model, options, providers=["CPUExecutionProvider"])


def case_each_way_to_run_is_a_task_with_the_rows_of_its_first_input():
    session = load("negate.onnx")
    binding = session.io_binding()
    binding.bind_cpu_input("x", X), binding.bind_output("y")
    with capture() as records:
        assert (session.run(["y"], {"x": X})[0] == -X).all()
        session.run(output_names=None, input_feed={"x": X[:2]})
        session.run_with_ort_values(None, {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)})
        session.run_with_iobinding(binding)
        try:
            session.run(None, {})
        except ValueError as error:
            assert "missing" in str(error)
    assert [(task.action, task.size, task.result) for task in tasks_of(records, model="negate")] == [
        *(("run", 3, "ok"), ("run", 2, "ok"), ("run_with_ort_values", 3, "ok")),
        *(("run_with_iobinding", None, "ok"), ("run", None, "failed")),
    ]


# It outlives its case: freeing a session joins its threads with the GIL held, and a callback may have yet to return.
ASYNC_SESSION = load()


def case_run_async_ends_at_its_callback():
    session, answers, wrong = ASYNC_SESSION, queue.SimpleQueue(), X.T.copy()
    with capture() as records:
        session.run_async(None, {"x": X}, lambda *given: answers.put(given), "mine")
        assert answers.get(timeout=30)[1:] == ("mine", "")
        session.run_async(None, {"x": wrong}, callback=lambda *given: answers.put(given), user_data=None)
        assert answers.get(timeout=30)[2]
    assert [(task.action, task.result) for task in tasks_of(records)] == [("run_async", "ok"), ("run_async", "failed")]


def case_a_model_has_the_most_telling_name_that_it_was_given():
    sessions = {
        "resnet": load("repository/resnet/1/model.onnx"),
        "tiny": load("hub/models--owner--tiny/snapshots/abc/onnx/model.onnx"),
        "tiny:decoder": load("hub/models--owner--tiny/snapshots/abc/decoder.onnx"),
        "ranker": load(graph="ranker"),
        "InferenceSession": load(),
    }
    with capture() as records:
        for session in sessions.values():
            session.run(None, {"x": X})
    assert [task.model for task in tasks_of(records)] == list(sessions)


def case_items_from_a_queue_are_a_batch_whatever_the_outputs_asked_for():
    session, inbox = load(), queue.Queue()
    for row in X:
        inbox.put(row)
    with capture() as records:
        worker = threading.Thread(target=lambda: session.run(["y"], {"x": numpy.stack([inbox.get() for _ in X])}))
        worker.start(), worker.join()
    assert [(task.batch_size, task.queue_inferred) for task in tasks_of(records)] == [(3, True)] * 3


def case_a_run_is_counted_once_and_keeps_nothing_alive():
    session = load("negate.onnx")
    with capture() as records, ThreadPoolExecutor(1) as pool:
        pool.submit(session.run, None, {"x": X}).result()
        with gputrace.trace(model="mine"):
            session.run(None, {"x": X})
    assert [(task.model, bool(task.queue_ns)) for task in tasks_of(records)] == [("negate", True), ("mine", False)]
    watched = weakref.ref(session)
    del session
    assert watched() is None
