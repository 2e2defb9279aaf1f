import json

import torch
from pickled_parts import gradient_norms, note_gradient, train
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autohalf
from autohalf.apex import amp
from autohalf.apex.fp16_utils import FP16_Optimizer
from autohalf.apex.normalization import FusedLayerNorm
from autohalf.apex.optimizers import FusedAdam

autohalf.configure(level="O2", dtype="fp16")
torch.manual_seed(0)
expected = {}


def build():
    return nn.Sequential(nn.Linear(4, 8), FusedLayerNorm(8), nn.Tanh(), nn.Linear(8, 2))


def keep(name, net, optimizer):
    torch.save((net, optimizer), f"{name}.pt")
    gradient_norms.clear()
    expected[name] = train(net, optimizer) + gradient_norms


loader = autohalf.loader(DataLoader(TensorDataset(torch.arange(10)), batch_size=4))
list(loader)
torch.save(loader, "loader.pt")

net = build()
net[3].register_full_backward_hook(note_gradient)
train(net, optimizer := autohalf.fuse(torch.optim.Adam(net.parameters(), 0.05)))
keep("hooked_model", net, optimizer)

net = build()
keep("apex_model", *amp.initialize(net, torch.optim.SGD(net.parameters(), 0.1), opt_level="O2"))

net = build()
train(net, optimizer := FusedAdam(net.parameters(), 0.05))
keep("apex_optimizer", net, optimizer)

net = build()
train(net, optimizer := FP16_Optimizer(torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)))
keep("apex_wrapped_optimizer", net, optimizer)

with open("expected.json", "w") as file:
    print(json.dumps(expected), file=file)
