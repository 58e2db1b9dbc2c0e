"""Two models share one worker thread, in a program that has never heard of gputrace. It needs no library.

    gputrace run --trace __main__:Model.predict -- python examples/unchanged_workers.py

The queue needs no flag. Were the models `torch.nn.Module`s, they would need none either.
"""

import queue
import threading
import time


class Model:
    seconds = 0.0

    def predict(self, rows):
        time.sleep(self.seconds)  # stands for the device
        return [len(row) for row in rows]


class Classify(Model):
    seconds = 0.001


class Summarise(Model):
    seconds = 0.4


def work(inbox):
    models = {"classify": Classify(), "summarise": Summarise()}
    while (request := inbox.get()) is not None:
        models[request["model"]].predict([request["text"]])


if __name__ == "__main__":
    inbox = queue.Queue()
    worker = threading.Thread(target=work, args=(inbox,), name="worker")
    worker.start()
    for number in range(200):
        inbox.put({"model": "summarise" if number == 50 else "classify", "text": f"request {number}"})
        time.sleep(0.004)
    inbox.put(None)
    worker.join()
