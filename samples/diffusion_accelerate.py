"""Trains a DDPM with an EMA of its weights under Accelerate, on generated pictures of CIFAR-10's size."""

import argparse
import copy
import os
import time

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusion_model import UNet
from torch.utils.data import DataLoader, TensorDataset

TIMESTEPS = 1000


class EMA:
    def __init__(self, model, decay):
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.decay, self.updates = decay, 0

    @torch.no_grad()
    def update(self, model):
        self.updates += 1
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        for average, weight in zip(self.model.parameters(), model.parameters()):
            average.mul_(decay).add_(weight.detach(), alpha=1 - decay)

    def state_dict(self):
        return {"model": self.model.state_dict(), "updates": self.updates}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.updates = state["updates"]


def make_pictures(count, size):
    return F.interpolate(2 * torch.rand(count, 3, 4, 4) - 1, size=size, mode="bicubic").clamp(-1, 1)


def denoising_loss(model, images, alphas_cumprod):
    noise = torch.randn_like(images)
    t = torch.randint(0, TIMESTEPS, (images.size(0),), device=images.device)
    alpha = alphas_cumprod[t].view(-1, 1, 1, 1)
    noisy = alpha.sqrt() * images + (1 - alpha).sqrt() * noise
    return F.mse_loss(model(noisy, t).float(), noise)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model and tiny pictures, for a CPU")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--gradient-accumulation-steps", type=int, default=1)
    parser.add_argument("--pictures", type=int, default=50000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--ema-decay", type=float, default=0.9999)
    parser.add_argument("--mixed-precision", choices=("no", "fp16", "bf16"))
    parser.add_argument("--log-every", type=int, default=20)
    parser.add_argument("--state-dir", help="a folder to resume from if it exists, and to write after each epoch")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="where to write the EMA's weights")
    args = parser.parse_args()

    accelerator = Accelerator(
        gradient_accumulation_steps=args.gradient_accumulation_steps, mixed_precision=args.mixed_precision
    )
    set_seed(args.seed)
    size = 8 if args.small else 32
    dataset, held_out = TensorDataset(make_pictures(args.pictures, size)), make_pictures(256, size)
    loader = DataLoader(dataset, batch_size=args.batch_size, shuffle=True, drop_last=True)
    alphas_cumprod = torch.cumprod(1 - torch.linspace(1e-4, 0.02, TIMESTEPS), dim=0).to(accelerator.device)

    model = UNet(width=16, multipliers=(1, 2), blocks=1) if args.small else UNet()
    ema = EMA(model.to(accelerator.device), args.ema_decay)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=1e-6)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 20))
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    accelerator.register_for_checkpointing(ema)
    if args.state_dir and os.path.isdir(args.state_dir):
        accelerator.load_state(args.state_dir)

    running_loss, batches, started = 0.0, 0, time.time()
    for epoch in range(args.epochs):
        model.train()
        for (images,) in loader:
            with accelerator.accumulate(model):
                loss = denoising_loss(model, images, alphas_cumprod)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            running_loss += loss.item()
            batches += 1
            if accelerator.sync_gradients:
                ema.update(accelerator.unwrap_model(model))
                if ema.updates % args.log_every == 0:
                    step_ms = 1000 * (time.time() - started) / args.log_every
                    accelerator.print(f"step {ema.updates} loss {running_loss / batches:.4f} {step_ms:.2f} ms/step")
                    running_loss, batches, started = 0.0, 0, time.time()

        with torch.no_grad():
            held_out_loss = denoising_loss(ema.model, held_out.to(accelerator.device), alphas_cumprod)
        accelerator.print(f"epoch {epoch} EMA's validation loss {held_out_loss.item():.4f}")
        if args.state_dir:
            accelerator.save_state(args.state_dir)

    if args.save:
        accelerator.save(ema.model.state_dict(), args.save)


if __name__ == "__main__":
    main()
