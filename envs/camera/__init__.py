"""Simulated changes of the camera and the scene, for evaluation. Training augmentation shares no code with them."""
