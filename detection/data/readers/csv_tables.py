"""CSV in two forms: `image,label-file` rows as in the tutorial, or a row for each box."""

import csv
import io
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from detection.data.readers.inventory import ANY_IMAGE_SUFFIXES, Inventory, beginning, folder_of, suffix_of
from detection.data.readers.layout import LABEL_FOLDERS, written_parts
from detection.data.readers.pairing import label_folders_for, pair_named_images, with_ancestors
from detection.data.readers.records import Label, Record, number, stated_size
from detection.data.readers.voc import CORNER_TAGS
from detection.data.readers.yolo import read_yolo_labels
from detection.errors import InputError, noting
from detection.files import class_name, read_text

COLUMNS = ("filename", "width", "height", "class", *CORNER_TAGS)
RETINANET_COLUMNS = ("filename", *CORNER_TAGS, "class")  # the other order in which rows come with no header
EXPECTED_ROWS = f"`image,label-file` or `{','.join(COLUMNS)}`"
SYNONYMS = {
    **dict.fromkeys(["file", "image", "img", "imagename", "imagepath", "imageid", "path"], "filename"),
    **dict.fromkeys(["label", "classname", "labelname", "category", "name"], "class"),
    **dict(zip(["x1", "y1", "x2", "y2"], CORNER_TAGS, strict=True)),
}
GROUPED_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # "1,100" is 1100 in England and 1.1 in France
GROUPING_SPACE = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")  # "1 100" and "1'100"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell_with_suffix(self, suffixes: set[str]) -> str | None:
        return next((cell for cell in self.cells if suffix_of(cell) in suffixes), None)


class Table(NamedTuple):
    file: str
    delimiter: str
    rows: list[Row]


def is_label_table(file: str) -> bool:
    """Returns whether a CSV file may hold labels, and not figures or metadata."""
    start = re.sub(rb"[_ -]", b"", beginning(file, 1 << 16))
    has_image = any(suffix.encode() in start for suffix in ANY_IMAGE_SUFFIXES)
    has_box = re.search(rb"\bx1\b|(\d\"?[,;\t]\"?[\d.]*){3}\d", start) is not None
    return b"xmin" in start or (has_image and (b".txt" in start or has_box))


def read_table(file: str) -> Table:
    """Returns the rows that are not empty, split at the delimiter that most lines have."""
    text = read_text(file)
    first_lines = text.split("\n", 50)[:50]
    # With semicolons, commas may be decimal marks, so they win only where they are on more lines.
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in first_lines))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"this is not valid CSV ({error})", file, reader.line_num) from error
    return Table(file, delimiter, [row for row in rows if any(row.cells)])


def decimal_mark(numbers: Sequence[str], delimiter: str) -> str | None:
    """Returns the table's decimal mark, "." or ",", or None if its numbers don't show which it is."""
    unclear = [text for text in numbers if GROUPED_OR_DECIMAL.fullmatch(text)]
    clear = [text for text in numbers if not GROUPED_OR_DECIMAL.fullmatch(text)]
    marks = {match.group(1) for text in clear if (match := re.search(r"([.,])\d*$", text))}
    if marks:
        return marks.pop() if len(marks) == 1 else None
    marks = {"," if "," in text else "." for text in unclear}
    if len(marks) != 1:
        return None
    mark = marks.pop()
    other_mark = "." if mark == "," else ","
    if not clear:
        # Every number has three places. As decimals, "1,100" and its like would put all the boxes in one tiny corner.
        are_all_under_ten = all(text.lstrip("-").index(mark) == 1 for text in unclear)
        is_decimal_point = delimiter == "," and mark == "."
        return other_mark if are_all_under_ten and not is_decimal_point else mark
    # Whole numbers have no places here, so a decimal would not end in 0. A comma delimiter rules out a decimal comma.
    is_grouping = any(text.endswith("0") for text in unclear)
    if delimiter == "," or (delimiter == "\t" and mark == "." and not is_grouping):
        return "."
    if is_grouping:
        return other_mark
    return None


def read_number(text: str, mark: str | None, what: str, file: str, line: int) -> float:
    """Returns the number in a cell, given the table's decimal mark."""
    text = GROUPING_SPACE.sub("", text)
    if mark is None and GROUPED_OR_DECIMAL.fullmatch(text):
        message = f"{what} is {text!r}, whose mark may be for thousands or for decimals: save it without separators"
        raise InputError(message, file, line)
    mark = mark or ("," if text.rfind(",") > text.rfind(".") else ".")
    grouping = "," if mark == "." else "."
    ungrouped = re.sub(rf"(?<=\d)[{grouping}](?=\d{{3}}(?!\d))", "", text)
    return number(ungrouped.replace(mark, "."), what, file, line)


def read_box_rows(table: Table, columns: Sequence[str], inventory: Inventory) -> list[Record]:
    """Returns a record for each image, from a row for each box. A row with no box is a background image."""
    file = table.file
    named_cells = [dict(zip(columns, row.cells, strict=False)) for row in table.rows]
    corner_texts = [cells[key] for cells in named_cells for key in CORNER_TAGS if cells.get(key)]
    mark = decimal_mark(corner_texts, table.delimiter)
    records: dict[str, Record] = {}
    for row, cells in zip(table.rows, named_cells, strict=True):
        name = cells.get("filename", "")
        if name not in records:
            records[name] = Record(file, name, line=row.line)
            with noting([]):  # the image knows its own size
                sides = [read_number(cells.get(key, ""), mark, key, file, row.line) for key in ("width", "height")]
                records[name].stated_size = stated_size(*sides)
        with noting(records[name].problems):
            if any(row.cells[len(columns) :]):
                message = f"this row has {len(row.cells)} values, but there are {len(columns)} columns"
                raise InputError(message, file, row.line)
            if any(cells.get(key) for key in ("class", *CORNER_TAGS)):
                x1, y1, x2, y2 = [read_number(cells.get(key, ""), mark, key, file, row.line) for key in CORNER_TAGS]
                if not cells.get("class"):
                    raise InputError("the class is missing", file, row.line)
                records[name].labels.append(Label(class_name(cells["class"]), (x1, y1, x2, y2), row.line))
    pair_named_images(list(records.values()), file, inventory)
    return list(records.values())


def read_pair_rows(table: Table, inventory: Inventory) -> list[Record]:
    """Returns a record for each row that names an image and its file of YOLO labels."""
    own_folder = folder_of(table.file)
    records = [Record(table.file, row.cell_with_suffix(ANY_IMAGE_SUFFIXES) or "", line=row.line) for row in table.rows]
    pair_named_images(records, table.file, inventory)
    nearby = [
        inventory.look_in(path).subfolder(name) for path in with_ancestors(own_folder, 1) for name in LABEL_FOLDERS
    ]
    places = [own_folder, *filter(None, nearby)]
    places_by_images = {
        folder: [*label_folders_for(inventory, folder), folder]
        for folder in {folder_of(record.image) for record in records if record.image}
    }
    labelled = []
    for row, record in zip(table.rows, records, strict=True):
        *folders, label_name = written_parts(row.cell_with_suffix({".txt"}) or "") or [""]
        spots = [os.path.normpath(os.path.join(place, *folders)) for place in places] + places
        spots += places_by_images[folder_of(record.image)] if record.image else []
        label_file = next(filter(None, (inventory.look_in(spot).file(label_name) for spot in spots)), None)
        if label_file:
            record.file = label_file
            record.line = None
            labelled.append(record)
        elif label_name:
            inventory.findings.note("label file(s) not found, so that their images are backgrounds", label_name)
    read_yolo_labels(labelled, own_folder, None, inventory)
    return records


def column_names(cells: list[str]) -> list[str]:
    """Returns our name for each cell of a header, whatever its case and spacing."""
    columns = [re.sub("[^a-z0-9]", "", cell.lower()) for cell in cells]
    return [column if SYNONYMS.get(column) in columns else SYNONYMS.get(column, column) for column in columns]


def read_csv(file: str, inventory: Inventory) -> list[Record]:
    """Returns a record for each image in a table. Rows above the header, or above the first row of data, are titles."""
    table = read_table(file)
    for position, row in enumerate(table.rows):
        columns = column_names(row.cells)
        if {"filename", "class", *CORNER_TAGS} <= set(columns):
            # Tables that were pasted together repeat their header.
            body = [other for other in table.rows[position:] if other.cells != row.cells]
            return read_box_rows(table._replace(rows=body), columns, inventory)
        if not row.cell_with_suffix(ANY_IMAGE_SUFFIXES):
            continue
        body = table.rows[position:]
        if any(other.cell_with_suffix({".txt"}) for other in body):
            return read_pair_rows(table._replace(rows=body), inventory)
        above = table.rows[position - 1]
        if position > 0 and sum(map(bool, above.cells)) >= len(RETINANET_COLUMNS):
            raise InputError(f"the header must have the columns {', '.join(COLUMNS)}", file, above.line)
        if len(row.cells) == len(RETINANET_COLUMNS) and not re.fullmatch(r"[\d.,]+", row.cells[-1]):
            return read_box_rows(table._replace(rows=body), RETINANET_COLUMNS, inventory)
        if len(row.cells) < len(COLUMNS):
            raise InputError(f"expected {EXPECTED_ROWS}", file, row.line)
        return read_box_rows(table._replace(rows=body), COLUMNS, inventory)
    raise InputError(f"no row is {EXPECTED_ROWS}", file)
