"""The training loop, its data set and losses, and what span models and gates learn."""
