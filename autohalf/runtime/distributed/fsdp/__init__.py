"""What `--fsdp` adds to `--ddp`: weights, gradients and optimizer state in shards, by torch's `fully_shard`."""
