"""A continuous-batching engine, traced by the four marked lines. One long prompt stalls the others. Needs no GPU.

gputrace run -- python examples/engine_loop.py [--chunk TOKENS]
"""

import argparse
import queue
import threading
import time

import gputrace


class Request:
    def __init__(self, prompt_tokens, new_tokens):
        self.unread, self.unwritten, self.done = prompt_tokens, new_tokens, threading.Event()
        self.task = gputrace.enqueue(model="llm", action="generate", size=prompt_tokens)  # 1


def forward(tokens):
    time.sleep(0.008 + tokens * 0.0001)  # stands for a device


def engine(inbox, chunk):
    running = []
    while True:
        while not running or not inbox.empty():
            running.append(inbox.get())
        sizes = [min(request.unread, chunk) or 1 for request in running]
        with gputrace.iteration([request.task for request in running], sizes=sizes, action="step"):  # 2
            forward(sum(sizes))
        for request, size in zip(running, sizes, strict=True):
            request.unread = max(request.unread - size, 0)
            if not request.unread:
                request.unwritten -= 1
                request.task.token()  # 3
            if not request.unwritten:
                request.task.complete()  # 4
                request.done.set()
        running = [request for request in running if request.unwritten]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunk", type=int, default=1 << 30, help="the most tokens of one prompt in an iteration")
    inbox, requests = queue.SimpleQueue(), []
    threading.Thread(target=engine, args=(inbox, parser.parse_args().chunk), name="engine", daemon=True).start()
    for number in range(40):
        requests.append(Request(6000 if number == 20 else 20, 30))
        inbox.put(requests[-1])
        time.sleep(0.04)
    for request in requests:
        request.done.wait()


if __name__ == "__main__":
    main()
