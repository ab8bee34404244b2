"""Host time and device time, on a simulated GPU whose clocks are exact."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from benchmarks import report
from m2a.bench import cases, gpu_timing, table, timing

GPU = torch.device("cuda", 0)


class SimulatedGPU:
    """A launch costs the host some time, and the device runs it once it is free. As in PyTorch, a failed capture
    leaves its stream current, and the generator unusable until another capture ends."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.current = self.recording = None
        self.mode = self.failed_captures = 0
        self.generator_stuck = False

    def launch(self, host_ms, device_ms):
        self.now += host_ms / 1e3
        if self.recording is not None:
            self.recording.append(device_ms)
        elif self.generator_stuck:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        else:
            self.busy_until = max(self.busy_until, self.now) + device_ms / 1e3

    def synchronize(self, device=None):
        self.now = max(self.now, self.busy_until)

    def read_value(self):
        if self.mode:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.refuse_capture()
        self.synchronize()

    def refuse_capture(self):
        if self.recording is not None:
            raise RuntimeError("operation not permitted when stream is capturing\nand advice")

    def CUDAGraph(self):
        work = []
        return SimpleNamespace(work=work, replay=lambda: self.launch(0.01, sum(work)))

    def Event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: self.elapsed(event, end))
        event.record = lambda: setattr(event, "time", max(self.now, self.busy_until))
        return event

    def elapsed(self, start, end):
        assert end.time <= self.now, "the event has not happened yet"
        return (end.time - start.time) * 1e3

    def Stream(self, device):
        return SimpleNamespace(device="cpu")

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def graph(self, graph, stream):
        before, self.current, self.recording, self.generator_stuck = self.current, stream, graph.work, True
        try:
            yield
        except RuntimeError:
            self.failed_captures += 1
            raise
        finally:
            self.recording = None
        self.current, self.generator_stuck = before, False

    def get_sync_debug_mode(self):
        return self.mode

    def set_sync_debug_mode(self, mode):
        self.mode = mode


@pytest.fixture
def measured(monkeypatch):
    card = SimulatedGPU()
    for name in vars(SimulatedGPU):
        if hasattr(torch.cuda, name) and not name.startswith("_"):
            monkeypatch.setattr(torch.cuda, name, getattr(card, name))
    for module in (timing, gpu_timing):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: card.now))
    steps = {
        "eager": lambda: (card.launch(0.1, 0.1), card.read_value()),
        "lora": lambda: (card.launch(0.1, 0.1), card.refuse_capture()),
        "m2a": lambda: card.launch(0.5, 0.02),
        "peft": lambda: card.launch(0.25, 3.0),
    }
    return card, table.measure_apart(SimpleNamespace(steps=lambda: steps, device=GPU), 2)


def test_each_time_leaves_out_the_other(measured):
    _, times = measured
    assert (times["m2a"]["host_ms"], times["m2a"]["device_ms"]) == (0.5, 0.02)
    assert (times["peft"]["host_ms"], times["peft"]["device_ms"]) == (0.25, 3.0)
    assert [times[name]["ms"] for name in ("m2a", "peft")] == pytest.approx([0.5, 3.0], rel=0.05)


def test_what_cannot_be_captured_is_reported_and_spoils_nothing(measured):
    card, times = measured
    assert times["eager"]["not_captured"] == "called a synchronizing CUDA operation"
    assert times["lora"]["not_captured"] == "operation not permitted when stream is capturing"
    assert "device_ms" not in times["lora"] and times["lora"]["host_ms"] == 0.1
    assert (card.failed_captures, card.current, card.mode, card.generator_stuck) == (1, None, 0, False)


def test_the_terminal_and_the_report_show_both(measured):
    _, times = measured
    case = cases.ON_GPU[0]
    assert "host   0.250 ms   0.50×   device   3.000 ms 150.00×" in table.lay_out(case, times)
    hardware = {"gpu": "A card", "cpu": "A CPU", "threads": 1, "torch": "2"}
    results = {"hardware": hardware, "layer": {str(case): {"times": times}}}
    device, _, host = report.tables(results).partition("device time")[2].partition("host time")
    assert f"| {case} | 0.02 ±0% | not captured | not captured | 150× faster |" in device
    assert f"| {case} | 0.5 ±0% | 2.50× slower | 5.00× slower | 2.00× slower |" in host
