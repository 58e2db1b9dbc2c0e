"""A program that closes our connections' descriptors keeps the sockets that it opens next, and loses no task."""

import pytest

from support.receivers import HANG, OtlpStub


@pytest.mark.full
@pytest.mark.parametrize("forks", [False, True])
def test_idle_connections_are_made_again(python, grpc_receiver, elastic, certificate, forks):
    with OtlpStub(tls=certificate.server_context()) as secure:
        program = f"""
            import os, gputrace
            from support.daemon import check_untouched, replace_descriptors
            from support.delivering import run_tasks
            export = "otlp:{secure.url},otlp-grpc:{grpc_receiver.url},elasticsearch:{elastic.url}"
            gputrace.configure(export=export, metrics="otlp", flush_on_sigterm=False)
            run_tasks(1)
            assert gputrace.flush()
            if {forks} and os.fork():
                os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
            for below in (40, 80):
                own = replace_descriptors(below)
                run_tasks(1)
                assert gputrace.flush()
                check_untouched(own)
            own = replace_descriptors(120)
            gputrace.shutdown()
            check_untouched(own)
        """
        assert python(program, env={"OTEL_EXPORTER_OTLP_CERTIFICATE": certificate.pem}).stderr == ""
        secure.accepted = [request.body for request in secure.requests if request.path == "/v1/traces"]
        assert len(secure.tasks) == len(grpc_receiver.tasks) == len(elastic.of_kind("task")) == 3


def test_a_request_that_awaits_its_answer_reads_nothing_of_the_programs(python, receiver, tmp_path):
    receiver.faults.append(lambda request: (tmp_path / "sent").touch() or HANG)
    program = f"""
        import os, gputrace
        from support.daemon import check_untouched, replace_descriptors
        from support.delivering import run_tasks
        from support.waiting import wait_until
        gputrace.configure(export="otlp:{receiver.url}", flush_interval="20ms", flush_on_sigterm=False)
        run_tasks(1)
        wait_until(lambda: os.path.exists("sent"))
        own = replace_descriptors()
        assert gputrace.flush()
        check_untouched(own)
    """
    python(program, env={"OTEL_EXPORTER_OTLP_TIMEOUT": "600000"})
    assert len(receiver.tasks) == 1
