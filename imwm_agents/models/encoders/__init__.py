"""Encoders of images and state vectors."""
