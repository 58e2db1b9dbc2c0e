"""What a fast request costs under `gputrace run`, beside OpenTelemetry's ASGI instrumentation, in CPU of the server.

gputrace writes its spans to a file. OpenTelemetry's go through its batch processor to an exporter that discards them,
which flatters it. The target is under half of its cost.
"""

import contextlib
import http.client
import socket
import subprocess
import sys
import tempfile
import time

REQUESTS, ROUNDS, CONNECTIONS = 2000, 9, 20


def serve(variant, descriptor):
    import uvicorn
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse
    from starlette.routing import Route

    flush = getattr(sys.modules.get("gputrace"), "flush", lambda: None)

    async def item(request):
        return PlainTextResponse("ok")

    async def cpu(request):
        flush()
        return PlainTextResponse(str(time.process_time()))

    app = Starlette(routes=[Route("/items/{number}", item), Route("/cpu", cpu)])
    if variant == "OpenTelemetry":
        from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
        from opentelemetry.sdk.trace import TracerProvider, export

        class Discard(export.SpanExporter):
            def export(self, spans):
                return export.SpanExportResult.SUCCESS

        provider = TracerProvider()
        provider.add_span_processor(export.BatchSpanProcessor(Discard()))
        app, flush = OpenTelemetryMiddleware(app, tracer_provider=provider), provider.force_flush
    config = uvicorn.Config(app, log_level="error", timeout_keep_alive=600)
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


@contextlib.contextmanager
def connections_to(variant, *wrapper):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [*wrapper, sys.executable, __file__, variant, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], stderr=subprocess.DEVNULL) as server:
            try:
                yield [http.client.HTTPConnection(*listener.getsockname(), timeout=60) for _ in range(CONNECTIONS)]
            finally:
                server.terminate()


def one_round(connections):
    """The server's CPU for a request, in µs."""

    def cpu_s():
        connections[0].request("GET", "/cpu")
        return float(connections[0].getresponse().read())

    before = cpu_s()
    for number in range(REQUESTS // CONNECTIONS):
        for connection in connections:
            connection.request("GET", f"/items/{number}")
        for connection in connections:
            connection.getresponse().read()
    return (cpu_s() - before) / REQUESTS * 1e6


def main():
    from gputrace.readers.recording import Recording

    with tempfile.TemporaryDirectory() as directory:
        wrappers = {"plain": [], "OpenTelemetry": []}
        wrappers["gputrace"] = [sys.executable, "-m", "gputrace", "run", "-o", directory, "--"]
        with contextlib.ExitStack() as stack:
            servers = {name: stack.enter_context(connections_to(name, *it)) for name, it in wrappers.items()}
            rounds = [{name: one_round(server) for name, server in servers.items()} for _ in range(ROUNDS)]
        recorded = sum(record.action == "GET /items/{number}" for record in Recording([directory]))
    costs = {name: min(each[name] for each in rounds) for name in wrappers}
    added = {name: cost - costs["plain"] for name, cost in costs.items()}
    print(f"{'CPU a request, in µs':22} {'total':>8} {'added':>8}")
    for name, cost in costs.items():
        print(f"{name:22} {cost:8.1f} {added[name]:8.1f}")
    share = added["gputrace"] / added["OpenTelemetry"]
    print(f"gputrace costs {share:.0%} of what OpenTelemetry does; the target is under 50%.")
    print(f"{recorded:,} of {REQUESTS * ROUNDS:,} requests were recorded.")
    return share >= 0.5 or recorded != REQUESTS * ROUNDS


if __name__ == "__main__":
    sys.exit(serve(*sys.argv[1:]) if sys.argv[1:] else main())
