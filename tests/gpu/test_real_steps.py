"""A training loop's device times on a real GPU."""

import json

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("framework", ["PyTorch"])
def test_a_loop_that_the_device_holds_up_says_so(under_run, cli):
    tasks = under_run("""
    from torch.utils.checkpoint import checkpoint
    torch = gpu.torch
    layers = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096) for _ in range(8)]).cuda()

    class Net(torch.nn.Module):
        def forward(self, x):
            return checkpoint(layers, x, use_reentrant=False)

    net, optimizer, x = Net(), torch.optim.Adam(layers.parameters()), torch.randn(8192, 4096, device="cuda")
    for _ in range(40):
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    """)
    [unit] = json.loads(cli("report", "out", "--json").stdout)["units"]
    assert unit["count"] == 40 and {(task.model, task.result) for task in tasks} == {("Net", "ok")}
    times = {part: figures["p50"] for part, figures in unit["device_ns"].items()}
    assert times["backward"] > times["forward"] > 0 < times["optimizer"]
    assert sum(times.values()) == pytest.approx(unit["total_ns"]["p50"], rel=0.2)
    assert unit["tail"]["causes"][0]["kind"] == "device"
