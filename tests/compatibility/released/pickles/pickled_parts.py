"""What the pickles name beside torch and autohalf, and the training that comes before and after them."""

import torch

import autohalf

gradient_norms = []


def note_gradient(module, inputs, outputs):
    gradient_norms.append(outputs[0].float().norm().item())


def train(net, optimizer, steps=3):
    losses = []
    for x in torch.arange(steps * 64.0).square().sin().view(steps, 16, 4):
        with autohalf.autocast():
            loss = (net(x).float() - x[:, :2]).square().mean()
        optimizer.zero_grad()
        autohalf.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses
