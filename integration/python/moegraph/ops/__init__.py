"""The operations, and their registration as `torch.ops.moegraph`."""
