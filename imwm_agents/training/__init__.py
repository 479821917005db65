"""Training from images and actions alone. `trainer.py` lists the stages in order, and runs them."""
