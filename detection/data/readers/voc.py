"""Pascal VOC XML, with one file for each image, and CVAT's XML, with one file for all."""

import math
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from detection.data.readers.inventory import Inventory, beginning
from detection.data.readers.pairing import pair_named_images
from detection.data.readers.records import ClassList, Corners, Label, Record, bounding_box, number, stated_size
from detection.errors import InputError, noting
from detection.files import class_name, read_bytes, read_text

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def is_voc(file: str) -> bool:
    start = beginning(file)
    return b"<annotation" in start and b"<annotations" not in start


def is_cvat(file: str) -> bool:
    return b"<annotations" in beginning(file)


def parse_xml(file: str) -> Element:
    """Returns the root element, with tags in lower case and each element's line number as its attribute "line"."""
    builder = TreeBuilder()
    parser = expat.ParserCreate()  # ElementTree's own parser forgets line numbers

    def start(tag: str, attributes: dict[str, str]) -> None:
        attributes["line"] = str(parser.CurrentLineNumber)
        builder.start(tag.lower(), attributes)

    def refuse_entity(*_: object) -> None:
        raise InputError("it declares XML entities, which labels don't have and which can expand without end", file)

    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    content = read_bytes(file).lstrip()
    try:
        parser.Parse(content or b"<annotation/>", True)
    except InputError:
        raise
    except expat.ExpatError as error:
        read_text(file)  # raises if the real cause is the encoding
        cause = expat.ErrorString(error.code)
        raise InputError(f"this is not well-formed XML ({cause})", file, error.lineno) from error
    except (ValueError, LookupError) as error:
        raise InputError(f"its encoding can't be read ({error}): save it as UTF-8", file) from error
    return builder.close()


def read_object(element: Element, file: str) -> Label:
    """Returns the label in one of VOC's <object> elements."""
    line = int(element.attrib["line"])
    name = class_name(element.findtext("name", ""))
    box = element.find("bndbox")  # its own, not that of a <part> inside it
    if not name:
        raise InputError("this <object> has no <name>", file, line)
    if box is None:
        raise InputError("this <object> has no <bndbox>", file, line)
    x1, y1, x2, y2 = [number(box.findtext(tag), f"<{tag}>", file, line) for tag in CORNER_TAGS]
    # VOC counts pixels from 1, and includes the last. Empty boxes and fractions stay as they are, to be seen as such.
    if x2 > x1 and y2 > y1 and max(x2, y2) > 1:
        x1 -= 1
        y1 -= 1
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return Label(name, (x1, y1, x2, y2), line, difficult)


def read_voc(file: str) -> Record:
    """Returns the labels in one VOC file."""
    record = Record(file)
    with noting(record.problems):
        root = parse_xml(file)
        if root.tag != "annotation":
            raise InputError(f"this is not Pascal VOC XML: it starts with <{root.tag}>, not <annotation>", file)
        record.image_name = root.findtext("filename", "").strip()
        record.stated_size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
        for element in root.findall("object") + root.findall("objects/object"):
            with noting(record.problems):
                record.labels.append(read_object(element, file))
    return record


def read_cvat_shape(shape: Element, file: str, line: int) -> Corners:
    """Returns the box round one of CVAT's <box> or <polygon> elements."""
    if shape.tag == "polygon":
        texts = shape.get("points", "").replace(";", ",").split(",")
        values = [number(text, "a point", file, line) for text in texts]
        if len(values) % 2:
            raise InputError("this polygon's points are not pairs of x and y", file, line)
        return bounding_box(values[::2], values[1::2])
    if shape.tag != "box":
        raise InputError(f"CVAT's <{shape.tag}> shapes are not read: export the task as COCO", file, line)
    x1, y1, x2, y2 = [number(shape.get(key), key, file, line) for key in ("xtl", "ytl", "xbr", "ybr")]
    angle = math.radians(number(shape.get("rotation", 0), "rotation", file, line))
    if not angle:
        return x1, y1, x2, y2
    # The box is turned about its centre.
    width = (x2 - x1) * abs(math.cos(angle)) + (y2 - y1) * abs(math.sin(angle))
    height = (x2 - x1) * abs(math.sin(angle)) + (y2 - y1) * abs(math.cos(angle))
    return (x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2


def read_cvat(file: str, inventory: Inventory) -> list[Record]:
    """Returns a record for each <image> of a file in the format "CVAT for images"."""
    root = parse_xml(file)
    if root.tag != "annotations":
        raise InputError("this XML holds the labels of at most one image: give its folder", file)
    if root.find("track") is not None:
        raise InputError('this is "CVAT for video": export the task as "CVAT for images" or as COCO', file)
    names = [class_name(name.text or "") for name in root.findall("meta/*/labels/label/name")]
    classes = ClassList(list(dict.fromkeys(names)), file)
    records = []
    for image in root.findall("image"):
        size = stated_size(image.get("width"), image.get("height"))
        record = Record(file, image.get("name", ""), line=int(image.attrib["line"]), classes=classes, stated_size=size)
        for shape in image:
            line = int(shape.attrib["line"])
            if shape.tag in ("tag", "points", "polyline", "skeleton"):
                inventory.findings.note("shape(s) passed over, being points, lines or tags", file)
                continue
            with noting(record.problems):
                name = class_name(shape.get("label", ""))
                record.labels.append(Label(name, read_cvat_shape(shape, file, line), line))
        records.append(record)
    pair_named_images(records, file, inventory)
    return records
