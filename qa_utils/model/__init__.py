"""Checkpoints and networks: the encoder's trunk and top, the gate and prompts."""
