"""Finds the label files of each format in an inventory, and gives each image the labels of the first that has any."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from detection.data.findings import Findings
from detection.data.readers import coco, csv_tables, labelme, voc, yolo
from detection.data.readers.config import Config
from detection.data.readers.inventory import Inventory, folder_of, has_label_rows, name_of
from detection.data.readers.layout import UNSPLIT, below, splits_named
from detection.data.readers.pairing import one_record_for_each_image, pair_label_files
from detection.data.readers.records import Record
from detection.errors import InputError

FileReader = Callable[[str, Inventory], list[Record]]
# The formats in which one file labels many images, by their suffix.
FILE_READERS: dict[str, FileReader] = {".json": coco.read_coco, ".xml": voc.read_cvat, ".csv": csv_tables.read_csv}
IN_ANOTHER_FORMAT = "passed over, their images having labels in another format"


class LabelFormat(NamedTuple):
    name: str
    find_files: Callable[[], list[str]]
    read_files: Callable[[list[str]], list[Record]]


class LabelReader:
    """Reads the labels of the data in `root`. `listed` are the images that its config or its lists name."""

    def __init__(
        self,
        inventory: Inventory,
        root: str,
        config: Config | None,
        listed: Collection[str],
        has_named_splits: bool = False,
    ) -> None:
        self.inventory = inventory
        self.root = root
        self.config = config
        self.listed = listed
        self.has_named_splits = has_named_splits  # by a config or a list

    def formats(self) -> list[LabelFormat]:
        """Returns the formats, the one that wins first."""
        voc_format = LabelFormat("VOC", lambda: self.files_like(".xml", voc.is_voc), self.read_voc)
        labelme_format = LabelFormat("LabelMe", lambda: self.files_like(".json", labelme.is_labelme), self.read_labelme)
        yolo_format = LabelFormat("YOLO", self.yolo_files, self.read_yolo)
        coco_format = LabelFormat("COCO", self.coco_files, lambda files: self.read_split_files(files, coco.read_coco))
        csv_format = LabelFormat("CSV", self.csv_files, lambda files: self.read_split_files(files, csv_tables.read_csv))
        cvat_format = LabelFormat("CVAT", self.cvat_files, lambda files: self.read_split_files(files, voc.read_cvat))
        if self.has_named_splits:
            return [yolo_format, voc_format, labelme_format, coco_format, csv_format, cvat_format]
        return [voc_format, coco_format, csv_format, yolo_format, labelme_format, cvat_format]

    def read(self) -> list[Record]:
        """Returns a record for each labelled image, and for each label whose image was not found."""
        records: list[Record] = []
        for label_format in self.formats():
            files = label_format.find_files()
            if not files:
                continue
            if not records:
                found = label_format.read_files(files)
            elif self.has_named_splits and label_format.name in ("COCO", "CSV", "CVAT"):
                # Beside a config's own labels, these are what they were converted from, and can take minutes to read.
                found = []
                for file in files:
                    self.inventory.pass_over(file, f"{label_format.name} label file(s) {IN_ANOTHER_FORMAT}")
            else:
                found = self.read_further(label_format, files, records)
            take_into_inventory(found, self.inventory)
            records += found
        return records

    def read_further(self, label_format: LabelFormat, files: list[str], records: list[Record]) -> list[Record]:
        """Returns a second format's records for images that have no labels yet.

        It is often a converted copy of the first. If it adds nothing, its own faults don't count.
        """
        inventory = self.inventory
        labelled = {record.image for record in records}
        findings = inventory.findings
        inventory.findings = trial_findings = Findings()
        found = []
        reason = f"{label_format.name} label file(s) {IN_ANOTHER_FORMAT}"
        try:
            if not labelled.issuperset(inventory.images()):
                found = label_format.read_files(files)
                files = [record.file for record in found]
        except InputError as problem:
            reason = f"{label_format.name} label file(s) passed over, because of {problem}"
        finally:
            inventory.findings = findings

        new = [record for record in found if record.image not in labelled or record.image is None]
        if not any(record.image and (record.labels or record.problems) for record in new):
            new = []
        else:
            findings.problems += trial_findings.problems
        for trial_reason, noted in trial_findings.notes.items():
            findings.notes[trial_reason] += noted
        inventory.use(record.file for record in new)
        for file in files:
            inventory.pass_over(file, reason)
        return new

    def files_like(self, suffix: str, is_format: Callable[[str], bool]) -> list[str]:
        """Returns the files with that suffix in each folder where any is of the format: a damaged one is among them."""
        by_folder = defaultdict(list)
        for file in self.inventory.open_files(suffix):
            by_folder[folder_of(file)].append(file)
        return [file for files in by_folder.values() if any(map(is_format, files)) for file in files]

    def yolo_files(self) -> list[str]:
        files = self.inventory.open_files(".txt")
        name_files = set(filter(yolo.is_name_file, files))
        self.inventory.use(name_files)
        return [file for file in files if file not in name_files]

    def coco_files(self) -> list[str]:
        files = self.inventory.open_files(".json")
        instances = [file for file in files if "instances" in name_of(file) and coco.is_coco(file)]
        if not instances:
            return list(filter(coco.is_coco, files))
        for file in files:  # COCO's own download has these beside the instances
            if name_of(file).startswith(("captions", "person_keypoints", "image_info", "panoptic", "stuff")):
                self.inventory.pass_over(file, "COCO file(s) passed over, being for other tasks than detection")
        return list(filter(coco.is_coco, self.inventory.open_files(".json")))

    def csv_files(self) -> list[str]:
        return list(filter(csv_tables.is_label_table, self.inventory.open_files(".csv")))

    def cvat_files(self) -> list[str]:
        return list(filter(voc.is_cvat, self.inventory.open_files(".xml")))

    def paired(self, records: list[Record], is_format: Callable[[str], bool]) -> list[Record]:
        """Returns the records with their images. A file that has no image and is not of the format is left out."""
        pair_label_files(records, self.inventory, self.listed)
        return [record for record in records if record.image or is_format(record.file)]

    def read_voc(self, files: list[str]) -> list[Record]:
        return one_record_for_each_image(self.paired(list(map(voc.read_voc, files)), voc.is_voc), self.inventory)

    def read_labelme(self, files: list[str]) -> list[Record]:
        records = [labelme.read_labelme(file, self.inventory.findings) for file in files]
        return one_record_for_each_image(self.paired(records, labelme.is_labelme), self.inventory)

    def read_yolo(self, files: list[str]) -> list[Record]:
        records = self.paired(list(map(Record, files)), has_label_rows)
        yolo.read_yolo_labels(records, self.root, self.config, self.inventory)
        return one_record_for_each_image(records, self.inventory)

    def read_split_files(self, files: list[str], read_file: FileReader) -> list[Record]:
        """Returns the records of files that each label many images, with the split that each file's path names."""
        records = []
        source_of: dict[tuple[str, str], str] = {}
        for file, split in choose_split_files(files, self.root, self.inventory).items():
            for record in read_file(file, self.inventory):
                record.split = split
                records.append(record)
                other = source_of.setdefault((split, record.name), file)
                if other != file:
                    message = f"{name_of(other)} and {name_of(file)} both label {record.image_name}: name one of them"
                    raise InputError(message, self.root)
            self.inventory.use([file])
        return records


def choose_split_files(files: Sequence[str], root: str, inventory: Inventory) -> dict[str, str]:
    """Returns the split of each file, without those that are copies or extracts of a train split beside them."""
    paths = {file: below(file, root) or name_of(file) for file in files}
    named = splits_named(paths.values())
    splits = {file: named[path] for file, path in paths.items()}
    folders_with_train = {folder_of(file) for file, split in splits.items() if split == "train"}
    chosen = {}
    for file, split in splits.items():
        if folder_of(file) not in folders_with_train or split not in ("trainval", UNSPLIT):
            chosen[file] = split
        elif split == "trainval":
            inventory.use([file])
        else:
            inventory.pass_over(file, "label file(s) passed over, being beside a train split and named for no split")
    return chosen


def take_into_inventory(records: Sequence[Record], inventory: Inventory) -> None:
    """Marks the records' files as used, and takes the other images of their images' folders into the data."""
    inventory.use(record.file for record in records)
    inventory.use(record.image for record in records)
    for folder in dict.fromkeys(folder_of(record.image) for record in records if record.image):
        inventory.add_images(folder)
