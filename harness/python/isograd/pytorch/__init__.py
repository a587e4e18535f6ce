"""What the pytorch engine and the recorder both need of PyTorch."""
