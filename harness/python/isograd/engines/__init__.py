"""The engines that are written in Python, one package each, and what they share."""
