"""What a rank of any framework tells the supervisor, and is told by it. Nothing here imports PyTorch."""
