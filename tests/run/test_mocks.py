"""A program that inspects, mocks or subclasses what the hooks replace gets what it would get untraced."""

import pytest

INSPECTS = """
    import asyncio, inspect, pickle, queue
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    from unittest import mock

    def outcome(function, *args, **kwargs):
        try:
            return function(*args, **kwargs)
        except Exception as error:
            return type(error)

    for kind in (queue.Queue, queue.SimpleQueue, asyncio.Queue, ThreadPoolExecutor, ProcessPoolExecutor):
        made = mock.create_autospec(kind, instance=True)
        for name in {"put", "get", "put_nowait", "get_nowait", "task_done", "submit"}.intersection(dir(kind)):
            method = getattr(kind, name)
            seen = [method.__name__, method.__qualname__, method.__doc__, pickle.loads(pickle.dumps(method)) is method]
            for look in (inspect.signature, inspect.getfullargspec, inspect.iscoroutinefunction, inspect.isroutine):
                seen.append(outcome(look, method))
            if kind is not queue.SimpleQueue:  # whose methods are in C, and cannot be changed
                seen += [method.__module__, inspect.getsourcefile(inspect.unwrap(method)), type(getattr(made, name))]
                seen.append(outcome(getattr(made, name), 1, 2, 3, 4) is TypeError)
                for options in ({}, {"autospec": True}, {"spec": True}, {"wraps": method}):
                    with mock.patch.object(kind, name, **options) as replacement:
                        seen += [type(replacement), asyncio.iscoroutinefunction(replacement)]
                    seen.append(getattr(kind, name) is method)
            print(kind.__name__, ascii(seen))
"""

MOCKS_AND_SUBCLASSES = """
    import asyncio, functools, queue
    from concurrent.futures import ThreadPoolExecutor
    from unittest import mock

    calls = []

    class Shelf(list):
        def __len__(self):
            calls.append("len")
            return super().__len__()

    class Own(queue.Queue):
        def _init(self, maxsize):
            self.queue = Shelf()
        def _qsize(self):
            calls.append(("_qsize", self.mutex.locked()))
            return len(self.queue)
        def _get(self):
            return self.queue.pop()

    class OwnAsync(asyncio.Queue):
        def _init(self, maxsize):
            self.items = Shelf()
        def _put(self, item):
            self.items.append(item)
        def _get(self):
            return self.items.pop()
        def empty(self):
            return not self.items

    def infer(item):
        return item

    async def main():
        with mock.patch("asyncio.queues.LifoQueue"), mock.patch("asyncio.current_task") as current_task:
            await (inbox := OwnAsync()).put("a")
            print(infer(await inbox.get()), current_task.mock_calls)

    (inbox := Own()).put("b")
    print(infer(inbox.get()))
    asyncio.run(main())
    print(calls)
    with ThreadPoolExecutor(1) as pool:
        for spec in (None, len, infer, functools.partial(len)):
            work = mock.MagicMock(spec=spec, return_value=1)
            print(pool.submit(work, 2).result(), pool.submit(functools.partial(work, 3)).result(), work.mock_calls)
"""


def test_every_hooked_method_looks_and_is_mocked_as_its_original(traced, python):
    assert sorted(traced(INSPECTS).stdout.splitlines()) == sorted(python(INSPECTS).stdout.splitlines())


@pytest.mark.full
def test_hooks_call_no_mock_and_no_code_of_a_subclass_and_still_time_its_items(traced, python):
    done = traced(MOCKS_AND_SUBCLASSES, "--trace", "__main__:infer")
    assert done.stdout == python(MOCKS_AND_SUBCLASSES).stdout and "internal error" not in done.said
    assert [bool(task.queue_ns) for task in done.tasks if task.action == "infer"][:2] == [True, True]
