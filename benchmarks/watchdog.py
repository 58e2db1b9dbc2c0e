"""The watchdog's share of a core under uvicorn: idle, and with 256 long requests open, against `stall_after=off`."""

import socket
import subprocess
import sys
import tempfile
import time

SERVER = """
import asyncio, socket, sys, threading, time, uvicorn
from fastapi import FastAPI

app = FastAPI()

async def nested(depth, seconds):
    await (nested(depth - 1, seconds) if depth else asyncio.sleep(seconds))

@app.get("/{seconds}")
async def wait(seconds: float):
    await nested(10, seconds)

listener = socket.create_server(("127.0.0.1", 0), backlog=512)
server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
threading.Thread(target=server.run, args=([listener],), daemon=True).start()
print(listener.getsockname()[1], flush=True)
for _ in sys.stdin:
    print(time.process_time(), flush=True)
"""
SECONDS = 15
TARGETS = {0: 0.01, 256: 0.03}


def request(port, seconds):
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(f"GET /{seconds} HTTP/1.0\r\n\r\n".encode())
    return connection


def share_of_a_core(stall_after, requests):
    with tempfile.TemporaryDirectory() as directory:
        run = [sys.executable, "-m", "gputrace", "run", "-o", directory, "--stall-after", stall_after, "--"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*run, sys.executable, "-c", SERVER], text=True, **pipes) as server:

            def cpu_s():
                print(file=server.stdin, flush=True)
                return float(server.stdout.readline())

            port = int(server.stdout.readline())
            with request(port, 0) as first:
                first.recv(1)
            connections = [request(port, 3600) for _ in range(requests)]
            time.sleep(3)
            before_s = cpu_s()
            time.sleep(SECONDS)
            used_s = cpu_s() - before_s
            server.stdin.close()
        for connection in connections:
            connection.close()
    return used_s / SECONDS


def main():
    met = True
    for requests, target in TARGETS.items():
        off, on = (share_of_a_core(stall_after, requests) for stall_after in ("off", "20ms"))
        met &= (is_met := on - off < target)
        figures = f"{off:.2%} of a core with it off, {on:.2%} with it on; target {target:.0%} more"
        print(f"{requests:>3} requests open: {figures}{'' if is_met else '  MISSED'}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
