"""From a user's files to each split's records, in four steps that every format goes through.

1. inventory.py lists the files.
2. formats.py finds the label files among them, and has each read by its format's module.
3. pairing.py finds each label's image.
4. source.py sorts the images into splits, and notes every file that was not used.
"""

EXPECTED = "a Pascal VOC, YOLO, COCO or LabelMe folder, or a .yaml, .data, .json, .xml or .csv file"
