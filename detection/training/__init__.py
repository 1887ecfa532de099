"""Training, in the order in which to read it.

step.py      one step: forward, loss, backward, update
trainer.py   the loop over epochs, and `train`, which starts or resumes it
recipe.py    the options, and the defaults for those that are left out
starting.py  the network that a run starts with, fresh or from trained weights
anchors.py   k-means for anchors
folder.py    the files that a run leaves
"""
