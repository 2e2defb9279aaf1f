"""Trains a Vision Transformer (ViT-S/16) under Lightning, on generated pictures."""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy


class Attention(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x):
        B, N, C = x.shape
        q, k, v = self.qkv(x).reshape(B, N, 3, self.heads, C // self.heads).permute(2, 0, 3, 1, 4).unbind(0)
        x = F.scaled_dot_product_attention(q, k, v)
        return self.proj(x.transpose(1, 2).reshape(B, N, C))


class Block(nn.Module):
    def __init__(self, dim, heads, dropout):
        super().__init__()
        self.norm1 = nn.LayerNorm(dim, eps=1e-6)
        self.attn = Attention(dim, heads)
        self.norm2 = nn.LayerNorm(dim, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Dropout(dropout), nn.Linear(4 * dim, dim))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class VisionTransformer(nn.Module):
    def __init__(self, image_size, patch_size, dim, depth, heads, classes, dropout):
        super().__init__()
        self.patch_embed = nn.Conv2d(3, dim, patch_size, stride=patch_size)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, dim))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, (image_size // patch_size) ** 2 + 1, dim))
        self.blocks = nn.Sequential(*[Block(dim, heads, dropout) for _ in range(depth)])
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.head = nn.Linear(dim, classes)

    def forward(self, images):
        x = self.patch_embed(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(x.size(0), -1, -1), x], dim=1) + self.pos_embed
        return self.head(self.norm(self.blocks(x))[:, 0])


class Classifier(L.LightningModule):
    def __init__(self, image_size=224, patch_size=16, dim=384, depth=12, heads=6, classes=100, dropout=0.1, lr=5e-4):
        super().__init__()
        self.save_hyperparameters()
        self.model = VisionTransformer(image_size, patch_size, dim, depth, heads, classes, dropout)
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
        self.val_accuracy = MulticlassAccuracy(classes, average="micro")

    def forward(self, images):
        return self.model(images)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        images, labels = batch
        return (images.float() / 255 - 0.5) / 0.25, labels

    def training_step(self, batch, batch_idx):
        images, labels = batch
        logits = self(images)
        loss = self.criterion(logits, labels)
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.log("train_accuracy", (logits.argmax(-1) == labels).float().mean())
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self(images)
        self.val_accuracy(logits, labels)
        self.log_dict({"val_loss": self.criterion(logits, labels), "val_accuracy": self.val_accuracy}, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr, weight_decay=0.05)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Pictures(Dataset):
    """Each class is a smooth pattern of colours. A sample is one of several crops of it."""

    def __init__(self, patterns, count, size):
        self.patterns, self.count, self.size = patterns, count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        label = index % len(self.patterns)
        margin = self.patterns.size(-1) - self.size + 1
        top, left = index * 7 % margin, index * 13 // 5 % margin
        return self.patterns[label, :, top : top + self.size, left : left + self.size], label


class PictureData(L.LightningDataModule):
    def __init__(self, count, classes, size, batch_size, workers):
        super().__init__()
        self.count, self.size, self.batch_size, self.workers = count, size, batch_size, workers
        patterns = F.interpolate(torch.rand(classes, 3, 6, 6), size=size * 5 // 4, mode="bilinear")
        self.patterns = (255 * patterns).to(torch.uint8)

    def train_dataloader(self):
        dataset = Pictures(self.patterns, self.count, self.size)
        return DataLoader(dataset, self.batch_size, shuffle=True, drop_last=True, num_workers=self.workers)

    def val_dataloader(self):
        dataset = Pictures(self.patterns, self.count // 10, self.size)
        return DataLoader(dataset, self.batch_size, num_workers=self.workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model and tiny pictures, for a CPU")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--pictures", type=int, default=25600)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--log-dir", default="vit-logs")
    parser.add_argument("--resume", help="a checkpoint file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="where to write the trained weights")
    args = parser.parse_args()

    L.seed_everything(args.seed)
    model = Classifier(32, 8, dim=64, depth=2, heads=2, classes=10) if args.small else Classifier()
    data = PictureData(args.pictures, model.hparams.classes, model.hparams.image_size, args.batch_size, args.workers)
    trainer = L.Trainer(
        max_epochs=args.epochs,
        devices=1,
        precision=args.precision,
        gradient_clip_val=1.0,
        logger=CSVLogger(args.log_dir),
        callbacks=[ModelCheckpoint(monitor="val_loss", save_last=True), LearningRateMonitor("step")],
    )
    trainer.fit(model, datamodule=data, ckpt_path=args.resume)
    metrics = trainer.callback_metrics
    print(f"training loss {metrics['train_loss_epoch']:.4f} validation loss {metrics['val_loss']:.4f}")
    if args.save:
        torch.save(model.model.state_dict(), args.save)


if __name__ == "__main__":
    main()
