"""Labelled images: from their files to a checked Dataset."""
