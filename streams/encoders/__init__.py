"""Opens the encoders that the settings name."""
