"""Transformers leaves out a mask that changes nothing, but not during a capture, when it cannot look at the values."""

import pytest
import torch

import autohalf
from autohalf.runtime.core.thread_state import thread
from helpers import events, in_place_of_inductor, notes

transformers = pytest.importorskip("transformers")


def train(device, has_mask, is_update, **recipe):
    autohalf.configure(level="O0", **recipe)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, use_cache=False, **sizes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def update(model, optimizer, ids):
        with autohalf.autocast():
            loss = model(input_ids=ids, attention_mask=torch.ones_like(ids) if has_mask else None, labels=ids).loss
        optimizer.zero_grad()
        autohalf.backward(loss)
        optimizer.step()

    for _ in range(8):
        (autohalf.whole_step(update) if is_update else update)(model, optimizer, torch.randint(20, (2, 8)).to(device))
    return model.state_dict()


@pytest.mark.parametrize(("has_mask", "is_update"), [(False, False), (True, False), (False, True)])
def test_a_capture_runs_the_compiled_blocks_of_a_batch_without_padding(graph_device, monkeypatch, has_mask, is_update):
    captured = []

    def backend(graph, inputs):
        return lambda *given: captured.append(thread.stand_ins is not None) or graph(*given)

    in_place_of_inductor(monkeypatch, backend)
    expected = train(graph_device, has_mask, is_update)
    found = train(graph_device, has_mask, is_update, graphs=True, compile="blocks")
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert (sum(captured), events()["graphs compiled"], notes()) == (2, 1, "") and events()["CUDA graph replays"]
    assert bool(events()["whole updates replayed"]) == is_update
    torch.compiler.reset()
