"""From images to the network's input: first a plan for each canvas, then its pixels.

A canvas is one input of the network, on which one image lies, or the four of a mosaic.
"""
