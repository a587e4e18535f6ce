"""The files that ranks write and the judge reads, as docs/trace.md describes them. Nothing here imports PyTorch."""
