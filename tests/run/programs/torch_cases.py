"""PyTorch modules, eager and compiled."""

import copy
import io
import pickle
import queue
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo.testing import CompileCounter

import gputrace
from gputrace.testing import capture

from support.hooked_cases import tasks_of

X = torch.ones(3, 4)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())

    def forward(self, x):
        return self.layers(x)


class Broken(Net):
    def forward(self, x):
        x = self.layers(x)
        torch._dynamo.graph_break()
        return self.layers(x)


def labels(records):
    return [(task.model, task.action) for task in tasks_of(records)]


def case_only_the_outermost_call_is_a_task_with_its_rows():
    with capture() as records:
        Net()(X), Net()(x=X[:2])
        try:
            Net()(torch.ones(1, 5))
        except RuntimeError as error:
            assert "shapes" in str(error)
    assert labels(records) == [("Net", "forward")] * 3
    assert [(task.size, task.result) for task in tasks_of(records)] == [(3, "ok"), (2, "ok"), (1, "failed")]


def case_a_module_in_a_decorated_exec_or_with_a_decorated_forward_is_not_counted_again():
    class Decorated(Net):
        forward = gputrace.trace(model="mine")(Net.forward)

    with capture() as records:
        Decorated()(X)
        with gputrace.trace(model="block", action="run"):
            Net()(X)
    assert labels(records) == [("mine", "forward"), ("block", "run")]


def case_a_module_called_by_a_pool_task_is_its_child_and_one_given_to_the_pool_is_the_task():
    def infer():
        return Net()(X)

    with capture() as records, ThreadPoolExecutor(1) as pool:
        pool.submit(infer).result(), pool.submit(Net(), X).result()
    outer, inner, alone = tasks_of(records)
    assert labels(records) == [(None, "infer"), ("Net", "forward"), ("Net", "forward")]
    assert inner.parent_span_id == outer.span_id and inner.queue_ns is None and alone.queue_ns


def case_stacked_items_are_a_batch():
    inbox = queue.Queue()
    for row in range(3):
        inbox.put(torch.full((4,), float(row)))
    with capture() as records:
        Net()(torch.stack([inbox.get() for _ in range(3)]))
    assert [(task.batch_size, task.queue_inferred) for task in tasks_of(records)] == [(3, True)] * 3


def case_a_batch_that_is_split_by_a_key_is_divided_by_its_rows():
    inbox = queue.Queue()
    for key, rows in (("a", 2), ("b", 1), ("a", 3), ("b", 2), ("c", 4)):
        inbox.put((key, torch.ones(rows, 4)))
    batch = [inbox.get() for _ in range(5)]
    with capture() as records:
        for wanted in "bca":
            Net()(torch.cat([x for key, x in batch if key == wanted]))
    assert [task.batch_size for task in tasks_of(records)] == [2, 2, 2, 2, None]
    assert len({task.exec_start_ns for task in tasks_of(records)[::2][:2]}) == 1  # both of "a" ran together


def case_a_compiled_module_is_one_task_a_call_one_graph_and_the_same_result():
    torch._dynamo.reset()
    net, counter = Net(), CompileCounter()
    expected, compiled = net(X), torch.compile(net, backend=counter, fullgraph=True)
    with capture() as records:
        assert all(torch.equal(compiled(X), expected) for _ in range(3))
    assert counter.frame_count == 1 and labels(records) == [("Net", "forward")] * 3, labels(records)


def case_a_module_compiled_in_place_is_one_task_a_call():
    torch._dynamo.reset()
    net, counter = Net(), CompileCounter()
    net.compile(backend=counter, fullgraph=True)
    with capture() as records:
        net(X), net(X)
    assert counter.frame_count == 1 and labels(records) == [("Net", "forward")] * 2


def case_many_compiled_classes_do_not_share_a_limit_on_recompiling():
    torch._dynamo.reset()
    counter = CompileCounter()
    for number in range(12):
        namespace = {}
        exec(f"def forward(self, x): return x + {number}", namespace)
        net = type(f"Net{number}", (torch.nn.Module,), namespace)()
        assert torch.compile(net, backend=counter, fullgraph=True)(X)[0, 0] == 1 + number
    assert counter.frame_count == 12


def case_modules_inside_a_compiled_function_add_no_graph_and_no_task():
    for backend, net in (
        (CompileCounter(), Net()),
        (CompileCounter(), Broken()),
        ("eager", Net()),
        ("aot_eager", Net()),
    ):
        torch._dynamo.reset()
        whole = type(net) is Net
        compiled = torch.compile(lambda x, net=net: net(x), backend=backend, fullgraph=whole)
        with capture() as records:
            compiled(X), compiled(X).sum().backward()
        assert not labels(records), (backend, labels(records))
        assert isinstance(backend, str) or backend.frame_count == (1 if whole else 2), backend.frame_count


def case_a_module_can_still_be_copied_saved_scripted_traced_and_exported():
    net = Net()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(net)
        torch.jit.save(scripted, io.BytesIO())
        forms = [copy.deepcopy(net), pickle.loads(pickle.dumps(net)), scripted, torch.jit.trace(net, X)]
    forms += [torch.fx.symbolic_trace(net), torch.export.export(net, (X,)).module()]
    expected = net(X)
    with capture() as records:
        assert all(torch.equal(form(X), expected) for form in forms)
    assert len(records) == 6 and [model for model, _ in labels(records)[:5]] == ["Net"] * 5, labels(records)


def case_data_loader_workers_exit_cleanly():
    loader = torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=4, num_workers=2)
    with capture() as records:
        for batch in loader:
            Net()(batch)
        iterator = iter(loader)
        workers = list(iterator._workers)
        del iterator
    assert [(task.size, task.queue_ns) for task in records] == [(4, None)] * 2
    assert [worker.exitcode for worker in workers] == [0, 0]


def case_the_api_compiles_with_no_break_and_no_recompilation():
    check_compiled_api()


def check_compiled_api(between=lambda: None):
    @gputrace.trace(model="inner", size=lambda x: len(x))
    def decorated(x):
        gputrace.current_task().set(rows=3)
        return x * 2

    @gputrace.trace
    def generator(x):
        yield x + 1

    def block(x):
        with gputrace.trace(model="block") as task:
            task.set(rows=3)
            task.mark("half")
            return x * 2

    def queued(x):
        with gputrace.enqueue(model="queued") as task:
            task.dequeue()
        with task.exec(), gputrace.batch([task]), gputrace.group(model="group"):
            return x * 2

    bodies = (decorated, lambda x: decorated(x), block, queued, lambda x: next(generator(x)))
    for body in bodies:
        torch._dynamo.reset()
        counter = CompileCounter()
        compiled = torch.compile(body, backend=counter, fullgraph=True)
        assert torch.equal(compiled(X), X * 2)
        between()
        with capture() as records, gputrace.trace(model="outer"):
            assert torch.equal(compiled(X), X * 2)
        assert counter.frame_count == 1 and [task.model for task in records] == ["outer"], (body, records)
