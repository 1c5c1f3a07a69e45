"""The parts of scripts/train_embedded_model.py."""
