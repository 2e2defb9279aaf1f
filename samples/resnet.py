"""Trains ResNet-50 on generated pictures, cropped, flipped and colour-jittered on the CPU."""

import argparse
import random
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


def conv_bn(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.reduce = conv_bn(inputs, width, 1)
        self.spatial = conv_bn(width, width, 3, stride)
        self.expand = conv_bn(width, 4 * width, 1)
        self.downsample = conv_bn(inputs, 4 * width, 1, stride) if stride > 1 or inputs != 4 * width else None
        nn.init.zeros_(self.expand[1].weight)

    def forward(self, x):
        out = F.relu(self.reduce(x), inplace=True)
        out = F.relu(self.spatial(out), inplace=True)
        out = self.expand(out)
        out += x if self.downsample is None else self.downsample(x)
        return F.relu(out, inplace=True)


class ResNet(nn.Module):
    def __init__(self, depths, width, classes):
        super().__init__()
        self.stem = nn.Sequential(conv_bn(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        blocks, channels = [], width
        for stage, depth in enumerate(depths):
            for index in range(depth):
                blocks.append(Bottleneck(channels, width << stage, 2 if stage and not index else 1))
                channels = 4 * (width << stage)
        self.blocks = nn.Sequential(*blocks)
        self.fc = nn.Linear(channels, classes)

    def forward(self, x):
        x = F.adaptive_avg_pool2d(self.blocks(self.stem(x)), 1)
        return self.fc(x.view(x.size(0), -1))


class Pictures(Dataset):
    """Each class is a smooth pattern of colours. A sample is a random view of it."""

    def __init__(self, count, classes, size):
        self.count, self.size = count, size
        patterns = F.interpolate(torch.rand(classes, 3, 6, 6), size=size * 8 // 7, mode="bilinear")
        self.pictures = (255 * patterns).to(torch.uint8)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        label = index % len(self.pictures)
        picture = self.pictures[label]
        side = random.randint(picture.size(1) // 2, picture.size(1))
        top, left = (random.randint(0, picture.size(1) - side) for _ in range(2))
        crop = picture[None, :, top : top + side, left : left + side].float() / 255
        image = F.interpolate(crop, size=self.size, mode="bilinear", antialias=True)[0]
        if random.random() < 0.5:
            image = image.flip(2)
        image = (image * random.uniform(0.7, 1.3)).clamp(0, 1)
        return (image - 0.45) / 0.225, label


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model and tiny pictures, for a CPU")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--pictures", type=int, default=25600)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.025)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="where to write the trained weights")
    args = parser.parse_args()

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    depths, width, classes, size = ((1, 1), 8, 10, 28) if args.small else ((3, 4, 6, 3), 64, 100, 224)
    dataset = Pictures(args.pictures, classes, size)
    loader = DataLoader(dataset, batch_size=args.batch_size, shuffle=True, num_workers=args.workers)

    model = ResNet(depths, width, classes).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

    for epoch in range(args.epochs):
        running_loss, started = 0.0, time.time()
        for step, (images, labels) in enumerate(loader, 1):
            images, labels = images.to(device), labels.to(device)
            loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            running_loss += loss.item()
            if step % 50 == 0:
                print(
                    f"epoch {epoch} step {step} loss {running_loss / 50:.4f} {20 * (time.time() - started):.2f} ms/step"
                )
                running_loss, started = 0.0, time.time()
        scheduler.step()

    if args.save:
        torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
