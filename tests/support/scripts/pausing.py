"""Rank 0 keeps the others waiting in each way that is no hang. Arguments: seconds, and a port."""

import http.client
import subprocess
import sys
import time

import torch

import regrow

SECONDS, PORT = float(sys.argv[1]), int(sys.argv[2])


def evaluate():
    end, matrix = time.monotonic() + SECONDS, torch.randn(200, 200)
    while time.monotonic() < end:
        matrix @ matrix


def compile_in_a_child():
    busy = f"import time\nend = time.time() + {SECONDS}\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-c", busy], check=True)


def upload():
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    connection.request("PUT", "/", bytes(2**14 * 20 * int(SECONDS)))
    connection.getresponse()


def hold_the_interpreter():
    began = time.process_time()
    sum(range(10**7))
    sum(range(int(1.5 * 10**7 * SECONDS / (time.process_time() - began))))


def declared():
    with regrow.long_section():
        time.sleep(SECONDS)


@regrow.long_section("10m")
def decorated():
    time.sleep(SECONDS)


def first_step():
    time.sleep(SECONDS)


PAUSES = [
    first_step,
    evaluate,
    compile_in_a_child,
    upload,
    hold_the_interpreter,
    declared,
    decorated,
]


@regrow.resilient
def train(run):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    data = run.data(torch.ones(8, 1), global_batch=8, micro_batch=4)
    for step in run.steps(10 * len(PAUSES), data=data, model=model, optimizer=optimizer):
        if run.rank == 0 and step.number % 10 == 1:
            pause, began = PAUSES[step.number // 10], time.monotonic()
            pause()
            if time.monotonic() - began > SECONDS / 2:
                print(pause.__name__, "was long enough")
        optimizer.zero_grad()
        for x in step.micro_batches():
            step.backward(model(x).mean())
        optimizer.step()


train()
