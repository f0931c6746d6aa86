"""Contrast vectors, the layer sweep, monitors and other tools' files. Runs no model."""
