"""The hooks of `gputrace run` come off, go back on, cannot be seen, and give way to a library that they do not know."""

import pytest


def test_shutdown_takes_off_every_hook_and_configure_puts_them_back(traced):
    done = traced(
        """
        import _queue, asyncio, queue, sys
        from concurrent.futures import ThreadPoolExecutor
        import gputrace

        def target():
            pass

        def ours():
            hooked = [queue.Queue.put, queue.Queue.get, asyncio.Queue.put_nowait, ThreadPoolExecutor.submit, target]
            return [
                *(hasattr(function, "__wrapped__") for function in hooked),
                queue.SimpleQueue is not _queue.SimpleQueue,
                any(finder.__module__.startswith("gputrace.") for finder in sys.meta_path),
            ]

        def work(action):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(action).result()
            target()

        assert all(ours()), ours()
        work(dict)
        gputrace.shutdown()
        assert not any(ours()), ours()
        work(set)
        made_meanwhile = queue.SimpleQueue()
        gputrace.configure()
        assert all(ours()) and isinstance(made_meanwhile, queue.SimpleQueue), ours()
        work(list)
        """,
        *("--trace", "__main__:target"),
    )
    assert sorted(task.action for task in done.tasks) == ["dict", "list", "target", "target"]


def test_a_hook_that_another_library_has_wrapped_stays_and_does_nothing(traced):
    done = traced("""
        from concurrent.futures import ThreadPoolExecutor
        import gputrace

        inner, seen = ThreadPoolExecutor.submit, []
        ThreadPoolExecutor.submit = theirs = lambda self, function: seen.append(function) or inner(self, function)
        with ThreadPoolExecutor(1) as pool:
            gputrace.shutdown()
            assert pool.submit(set).result() == set() and ThreadPoolExecutor.submit is theirs
            gputrace.configure()
            assert pool.submit(list).result() == [] and ThreadPoolExecutor.submit is theirs
        assert seen == [set, list]
    """)
    assert [task.action for task in done.tasks] == ["list"]


def test_isinstance_and_mocks_see_what_they_would_untraced(traced, python):
    source = """
        import _queue, abc, asyncio, inspect, queue
        from concurrent.futures import ThreadPoolExecutor
        from unittest import mock

        class Own(queue.SimpleQueue, abc.ABC):
            pass

        pools = ThreadPoolExecutor()._work_queue
        print(type(pools) is queue.SimpleQueue, [isinstance(q, Own) for q in (pools, Own())])
        print([isinstance(q, queue.SimpleQueue) for q in (pools, _queue.SimpleQueue(), Own(), queue.Queue(), 1)])
        print(isinstance(mock.Mock(spec=queue.SimpleQueue), queue.SimpleQueue))
        print(inspect.iscoroutinefunction(inspect.getattr_static(asyncio.Queue, "get")))
        for kind in (queue.Queue, asyncio.Queue, ThreadPoolExecutor):
            for made in (mock.create_autospec(kind, instance=True), mock.MagicMock(spec=kind)):
                print({name: type(getattr(made, name)).__name__ for name in dir(kind) if name[0] != "_"})
        try:
            mock.create_autospec(queue.Queue, instance=True).put()
        except TypeError as error:
            print(error)

        async def main():
            for options in ({}, {"autospec": True}):
                with mock.patch.object(asyncio.Queue, "get", return_value=1, **options):
                    print(await asyncio.Queue().get())
            made = mock.create_autospec(asyncio.Queue, instance=True)
            made.get.return_value = 2
            print(await made.get())

        asyncio.run(main())
    """
    assert traced(source).stdout == python(source).stdout


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("__version__ = '99.0'\nclass RawKernel: pass", "does not know this version"),
        ("__version__ = '9.6'\nRawKernel = ElementwiseKernel = ReductionKernel = dict", "supports 13 and later"),
    ],
    ids=["unknown shape", "too old"],
)
def test_an_integration_stands_down_whole_and_says_so_once(traced, script, source, reason):
    script(f"{source}\nown = RawKernel", "cupy.py")
    done = traced(
        """
        import cupy, gputrace
        assert cupy.RawKernel is cupy.own
        gputrace.shutdown(), gputrace.configure()
        assert cupy.RawKernel is cupy.own
        gputrace.trace(int)()
        """,
        "--cupy-kernels",
    )
    assert done.said.count("is not traced") == done.said.count(reason) == len(done.tasks) == 1
    assert "internal error" not in done.said
