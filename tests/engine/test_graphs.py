"""The fixed-shape step that a GPU replays, run on the CPU."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pharia_host.config.settings import EngineSettings
from pharia_host.engine.device import open_device
from pharia_host.engine.networks.torch import pretrained
from pharia_host.engine.networks.torch.graphs import GraphRecorder
from tests.support.checkpoints import tiny_checkpoint

from .reference import GRANITE, Reference, engine_for, generate, mixed_jobs, reply, tokens


def with_graphs(folder, **settings):
    device = replace(open_device(EngineSettings(device="cpu", step_tokens=20)), graphs=True)
    return engine_for(folder, device=device, **settings)


@pytest.fixture
def replays(monkeypatch):
    """For each recorded shape, how often it was replayed."""
    counts = []

    def record(self, function):
        index = len(counts)
        counts.append(0)

        def replay():
            counts[index] += 1
            function()

        function()
        return replay

    monkeypatch.setattr(GraphRecorder, "record", record)
    return counts


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("qwen3", {}), ("mistral", {"sliding_window": 8}), ("solar_open", {})],
)
def test_fixed_shapes_equal_the_plain_forward_pass(tmp_path, replays, caplog, architecture, config):
    engine = with_graphs(tiny_checkpoint(tmp_path, architecture, **config), cache_size=100_000)
    Reference(tmp_path).check_all(engine, *mixed_jobs(), generate(tokens(120, 9), 30))
    assert sum(replays) > 3 * len(replays) > 0
    assert "without CUDA graphs" not in caplog.text


def test_forced_tokens_fit_into_a_fixed_shape(tiny, replays):
    job = generate(tokens(9), 40, grammar='start: /[a-z]/ "forced" /[a-z]{4}/')
    engine = with_graphs(tiny)
    before = sum(replays)
    [steps] = engine.run(job)
    assert sum(replays) - before == len(steps) == 5
    assert reply(steps) == reply(engine_for(tiny).run(job)[0])


@pytest.mark.parametrize("architecture", ["qwen3", "granite", "smollm3", "qwen3_moe", "gpt_oss"])
def test_a_fixed_step_does_the_same_work_whatever_its_inputs(tmp_path, monkeypatch, architecture):
    """A replay repeats the recorded operators, so none may depend on a number on the device."""
    traces = defaultdict(set)

    class Tracing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            assert "_local_scalar_dense" not in str(operator)
            shapes = (each.shape for each in arguments if isinstance(each, torch.Tensor))
            self.trace += (operator, *shapes)
            return operator(*arguments, **options or {})

    def record(self, function):
        def replay():
            with Tracing() as tracing:
                tracing.trace = ()
                function()
            traces[function].add(tracing.trace)

        function()
        return replay

    monkeypatch.setattr(GraphRecorder, "record", record)
    monkeypatch.setattr(pretrained, "_groups_on_device", lambda _: True)
    config = {
        "granite": GRANITE,
        "smollm3": {"no_rope_layers": [1, 0]},
        "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    }.get(architecture, {})
    engine = with_graphs(tiny_checkpoint(tmp_path, architecture, **config), cache_size=100_000)
    Reference(tmp_path).check_all(engine, generate(tokens(3), 5), generate(tokens(5, 1), 5))
    assert "with graphs" in engine.loop.describe("m")
    assert {len(different) for different in traces.values()} == {1}


def _stale(self, function):
    function()
    return lambda: None


def _refused(self, function):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("record", "reason"), [(_stale, "differs"), (_refused, "not permitted")])
def test_a_bad_graph_is_dropped_at_the_start_with_a_warning(
    tiny, reference, monkeypatch, caplog, record, reason
):
    monkeypatch.setattr(GraphRecorder, "record", record)
    engine = with_graphs(tiny)
    assert "without CUDA graphs" in caplog.text
    assert reason in caplog.text
    reference.check_all(engine, *mixed_jobs())
